"""What all of one engine's generations share."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

import trio

from killcord.backend.protocol import Tokenizer, Tokens
from killcord.chat.prompts import Prompter
from killcord.errors import EngineUnavailable, KillcordError, QueueFull
from killcord.requests import ChatRequest, CompletionRequest, Request
from killcord.status import EngineInfo, LiveRequest, Status, Totals
from killcord.worker.loop import Worker

# How long a scope's exit waits for the running step. Only a hung or very slow backend needs this long.
RELEASE_SECONDS = 3.0
_INLINE_CHARACTERS = 2000  # about a millisecond of work, which is not worth a thread
_TOKENISING_THREADS = 4


class Member(Protocol):
    """An open generation."""

    @property
    def places(self) -> int: ...

    def unsubmitted(self) -> list[LiveRequest]: ...

    def fail(self, error: KillcordError) -> None: ...


class Runtime:
    def __init__(self, info: EngineInfo, worker: Worker, prompter: Prompter, tokenizer: Tokenizer) -> None:
        self.info = info
        self.worker = worker
        self.tokenizer = tokenizer
        self.outcomes = Counter[str]()
        self._prompter = prompter
        self._members: dict[Member, None] = {}
        self._tokenising = trio.CapacityLimiter(_TOKENISING_THREADS)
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

    async def prompts(self, requests: Sequence[Request]) -> list[Tokens]:
        now = datetime.now()
        if sum(map(_size, requests)) <= _INLINE_CHARACTERS:
            return [self._prompter.prompt(request, now, lambda: None) for request in requests]
        poll = trio.from_thread.check_cancelled
        return await trio.to_thread.run_sync(
            lambda: [self._prompter.prompt(request, now, poll) for request in requests],
            limiter=self._tokenising,
        )

    def problem(self) -> str | None:
        return "the engine is closed" if self._closed else self.worker.problem()

    def status(self) -> Status:
        snapshot = self.worker.snapshot()
        unsubmitted = [request for member in self._members for request in member.unsubmitted()]
        counts = self.outcomes + snapshot.counts
        totals = Totals(**{name: counts[name] for name in Totals.__dataclass_fields__})
        return Status((*snapshot.requests, *unsubmitted), snapshot.kv_used, totals, self.problem())

    async def close(self) -> None:
        self._closed = True
        for member in list(self._members):
            member.fail(EngineUnavailable("the engine was closed"))
        with trio.CancelScope(shield=True):
            # The vocabulary is freed with the model, so no thread may still be reading it.
            borrowers = [object() for _ in range(_TOKENISING_THREADS)]
            for borrower in borrowers:
                await self._tokenising.acquire_on_behalf_of(borrower)
            for borrower in borrowers:
                self._tokenising.release_on_behalf_of(borrower)
            await self.worker.stop(RELEASE_SECONDS)


def _size(request: Request) -> int:
    per_turn = 100  # what a template adds, and costs
    if isinstance(request, ChatRequest):
        return sum(len(m.content) + len(m.name or "") + per_turn for m in request.conversation)
    return len(request.prompt) + per_turn if isinstance(request, CompletionRequest) else 0
