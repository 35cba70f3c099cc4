"""What all of one engine's generations share."""

from collections import Counter
from typing import Protocol

import trio

from killcord.backend.protocol import Tokenizer
from killcord.errors import EngineUnavailable, KillcordError, QueueFull
from killcord.generation.texts import Texts
from killcord.status import EngineInfo, LiveRequest, Status, Totals
from killcord.worker.loop import Worker

# How long a scope's exit waits for the running step. Only a hung or very slow backend needs this long.
RELEASE_SECONDS = 3.0


class Member(Protocol):
    """An open generation."""

    @property
    def places(self) -> int: ...

    def unsubmitted(self) -> list[LiveRequest]: ...

    def fail(self, error: KillcordError) -> None: ...


class Runtime:
    def __init__(self, info: EngineInfo, worker: Worker, texts: Texts, tokenizer: Tokenizer) -> None:
        self.info = info
        self.worker = worker
        self.texts = texts
        self.tokenizer = tokenizer
        self.outcomes = Counter[str]()
        self._members: dict[Member, None] = {}
        self._closed = False
        self._closing = trio.Lock()

    def join(self, member: Member) -> None:
        if problem := self.problem():
            raise EngineUnavailable(problem)
        slots, queue = self.info.slots, self.info.queue
        if member.places + sum(other.places for other in self._members) > slots + queue:
            raise QueueFull(f"all {slots} slots and {queue} places in the queue are taken")
        self._members[member] = None

    def leave(self, member: Member) -> None:
        self._members.pop(member, None)

    def problem(self) -> str | None:
        return "the engine is closed" if self._closed else self.worker.problem()

    def status(self) -> Status:
        snapshot = self.worker.snapshot()
        unsubmitted = [request for member in self._members for request in member.unsubmitted()]
        counts = self.outcomes + snapshot.counts
        totals = Totals(**{name: counts[name] for name in Totals.__dataclass_fields__})
        return Status((*snapshot.requests, *unsubmitted), snapshot.cache, totals, self.problem())

    async def close(self) -> None:
        self._closed = True
        for member in list(self._members):
            member.fail(EngineUnavailable("the engine was closed"))
        with trio.CancelScope(shield=True):
            async with self._closing:
                await self.texts.close()
                await self.worker.stop(RELEASE_SECONDS)
