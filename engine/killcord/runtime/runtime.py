"""What all of one engine's requests share: the places in its queue, its worker, and its records."""

import logging
from collections import Counter
from typing import Protocol

import trio

from killcord.offloading import to_the_end
from killcord.runtime.preparer import Preparer
from killcord.runtime.request_state import RequestState
from killcord.runtime.worker import Worker
from killcord.values.errors import EngineUnavailable, KillcordError, QueueFull
from killcord.values.observer import Observer
from killcord.values.status import EngineInfo, Outcome

logger = logging.getLogger("killcord.request")

# How long a scope's exit waits for the running step. Only a hung or very slow backend needs this long.
RELEASE_SECONDS = 3.0


class OpenScope(Protocol):
    @property
    def places(self) -> int: ...

    def fail(self, error: KillcordError) -> None: ...


class Runtime:
    def __init__(self, info: EngineInfo, preparer: Preparer, worker: Worker, observer: Observer) -> None:
        self.info = info
        self.preparer = preparer
        self.worker = worker
        self.outcomes = Counter[str]()
        self._observer = observer
        self._switched_off: set[str] = set()
        self._scopes: dict[OpenScope, None] = {}
        self._closed = False

    def join(self, scope: OpenScope) -> None:
        if problem := self.problem():
            raise EngineUnavailable(problem)
        slots, queue = self.info.slots, self.info.queue
        if scope.places + sum(other.places for other in self._scopes) > slots + queue:
            raise QueueFull(f"all {slots} slots and {queue} places in the queue are taken")
        self._scopes[scope] = None

    def leave(self, scope: OpenScope) -> None:
        self._scopes.pop(scope, None)

    def problem(self) -> str | None:
        return "the engine is closed" if self._closed else self.worker.problem()

    def tell(self, method: str, *news: object) -> None:
        """Call a method of the observer."""
        if method not in self._switched_off:
            try:
                getattr(self._observer, method)(*news)
            except Exception:
                self._switched_off.add(method)
                logger.exception("The observer's %s raised, and is not called again.", method)

    def conclude(self, state: RequestState, outcome: Outcome, cause: str) -> None:
        """The first outcome stands."""
        if not state.outcome:
            state.outcome = outcome
            self.outcomes[outcome] += 1
            self.tell("ended", outcome, cause)
            logger.info("id=%s outcome=%s cause=%s %s", state.id, outcome, cause, state.log_fields())

    @trio.lowlevel.enable_ki_protection
    async def close(self) -> None:
        self._closed = True
        for scope in list(self._scopes):
            scope.fail(EngineUnavailable(self.worker.problem() or "the engine was closed"))
        await to_the_end(self._shut_down)

    async def _shut_down(self) -> None:
        await self.preparer.close()
        await self.worker.stop(RELEASE_SECONDS)
