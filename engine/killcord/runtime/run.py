"""One request from its start to its outcome."""

import time
from dataclasses import dataclass, field

from killcord.backend.protocol import Logits
from killcord.decoding.assembly import Assembler
from killcord.runtime.job import Job
from killcord.runtime.texts import Ready
from killcord.values.events import Choice, Event, Result, merged
from killcord.values.requests import Request
from killcord.values.status import Outcome

_LAG = 32  # events


@dataclass(eq=False, slots=True)
class Strand:
    """One choice, once it has been handed to the worker. That of an embedding has no assembler."""

    run: "Run"
    job: Job
    assembler: Assembler | None
    events_read: int = 0
    events_merged: int = 0  # how many there were when the unread ones were last merged
    first_token_at: float | None = None
    last_token_at: float | None = None
    vector: Logits | None = None

    @property
    def cause(self) -> str | None:
        """Why it is finished, if it is."""
        if self.assembler is None:
            return None if self.vector is None else "embedded"
        return self.assembler.finished.cause if self.assembler.finished else None

    def read(self) -> list[Event]:
        assert self.assembler
        fresh, lagged = self.assembler.events[self.events_read :], self.events_merged > self.events_read
        self.events_read += len(fresh)
        return list(merged(fresh)) if lagged else fresh

    def merge_unread(self) -> None:
        """A reader who lags gets deltas merged. It is done as they come, so that reading is quick."""
        assert self.assembler
        events, start = self.assembler.events, max(self.events_read, self.events_merged - 1)
        if len(events) - start > _LAG:
            events[start:] = merged(events[start:])
            self.events_merged = len(events)

    @property
    def generated(self) -> int:
        return len(self.assembler.tokens) if self.assembler else 0


@dataclass(eq=False, slots=True)
class Run:
    index: int
    request: Request
    id: str
    created_at: float = field(default_factory=time.monotonic)
    ready: Ready | None = None  # set once the request is accepted
    strands: list[Strand] = field(default_factory=list)
    outcome: Outcome | None = None

    @property
    def prompt_tokens(self) -> int:
        return 0 if self.ready is None else len(self.ready.prepared.prompt.tokens)

    @property
    def complete(self) -> bool:
        return len(self.strands) == self.request.n and all(strand.cause for strand in self.strands)

    def result(self) -> Result:
        assemblers = (strand.assembler for strand in self.strands if strand.assembler)
        return Result(self.id, tuple(Choice(tuple(merged(assembler.events))) for assembler in assemblers))
