"""One request from its start to its outcome, and its line in the log."""

import logging
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field

from killcord.chat.assembly import Assembler
from killcord.chat.prepared import Prepared
from killcord.events import Choice, Result, merged
from killcord.requests import Request
from killcord.status import Outcome
from killcord.worker.job import Job

logger = logging.getLogger("killcord.request")


@dataclass(eq=False, slots=True)
class Strand:
    """One choice, once it has been handed to the worker."""

    run: "Run"
    job: Job
    assembler: Assembler
    events_read: int = 0


@dataclass(eq=False, slots=True)
class Run:
    index: int
    request: Request
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    prepared: Prepared | None = None  # set once the request is accepted
    strands: list[Strand] = field(default_factory=list)
    outcome: Outcome | None = None

    @property
    def prompt_tokens(self) -> int:
        return 0 if self.prepared is None else len(self.prepared.prompt.tokens)

    @property
    def complete(self) -> bool:
        return len(self.strands) == self.request.n and all(s.assembler.finished for s in self.strands)

    def result(self) -> Result:
        return Result(
            self.id, tuple(Choice(tuple(merged(strand.assembler.events))) for strand in self.strands)
        )

    def conclude(self, outcome: Outcome, outcomes: Counter[str]) -> None:
        """The first outcome stands. The log gets numbers and fixed words, never a user's text."""
        if self.outcome or self.prepared is None:
            return
        self.outcome = outcome
        outcomes[outcome] += 1
        now = time.monotonic()
        causes = {s.assembler.finished.cause for s in self.strands if s.assembler.finished}
        admitted_at = min((s.job.admitted_at for s in self.strands if s.job.admitted_at), default=now)
        logger.info(
            "id=%s outcome=%s cause=%s prompt_tokens=%d completion_tokens=%d %s "
            "queue_ms=%s first_token_ms=%s total_ms=%s",
            self.id,
            outcome,
            ",".join(sorted(causes)) or "-",
            self.prompt_tokens,
            sum(len(strand.assembler.tokens) for strand in self.strands),
            self._reuse(),
            self._milliseconds(admitted_at),
            self._milliseconds(self.first_token_at),
            self._milliseconds(now),
        )

    def _reuse(self) -> str:
        sequence = self.strands[0].job.sequence if self.strands else None
        if sequence is None or (report := sequence.report) is None:
            return "cached_tokens=0 cache=-"
        message = "-" if report.message is None else report.message
        where = f"at_token={report.token} at_message={message}"
        return f"cached_tokens={sequence.cached} cache={report.match} {where}"

    def _milliseconds(self, moment: float | None) -> str:
        return "-" if moment is None else f"{1000 * (moment - self.created_at):.0f}"
