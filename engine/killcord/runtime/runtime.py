"""What all of one engine's generations share."""

from typing import Protocol

import trio

from killcord.backend.protocol import Backend
from killcord.offloading import to_the_end
from killcord.runtime.records import Records
from killcord.runtime.texts import Texts
from killcord.runtime.worker import Worker
from killcord.values.errors import EngineUnavailable, KillcordError, QueueFull
from killcord.values.status import EngineInfo, LiveRequest, Span, Status, Totals

# How long a scope's exit waits for the running step. Only a hung or very slow backend needs this long.
RELEASE_SECONDS = 3.0


class Member(Protocol):
    """An open generation."""

    @property
    def places(self) -> int: ...

    def unsubmitted(self) -> list[LiveRequest]: ...

    def spans(self) -> list[Span]: ...

    def fail(self, error: KillcordError) -> None: ...


class Runtime:
    def __init__(
        self, info: EngineInfo, backend: Backend, worker: Worker, texts: Texts, records: Records
    ) -> None:
        self.info = info
        self.worker = worker
        self.texts = texts
        self.tokenizer = backend.tokenizer
        self.suppressed_tokens = backend.info.suppressed_tokens
        self.records = records
        self._members: dict[Member, None] = {}
        self._closed = False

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
        counts = self.records.counts + snapshot.counts
        totals = Totals(**{name: counts[name] for name in Totals.__dataclass_fields__})
        requests = (*snapshot.requests, *unsubmitted)
        return Status(requests, snapshot.cache, totals, snapshot.most_steps_after_cancel, self.problem())

    def timeline(self) -> list[Span]:
        return [*self.records.spans, *(span for member in self._members for span in member.spans())]

    @trio.lowlevel.enable_ki_protection
    async def close(self) -> None:
        self._closed = True
        for member in list(self._members):
            member.fail(EngineUnavailable(self.worker.problem() or "the engine was closed"))
        await to_the_end(self._shut_down)

    async def _shut_down(self) -> None:
        await self.texts.close()
        await self.worker.stop(RELEASE_SECONDS)
