"""The requests of one `async with` block, which live and die together.

Updates are taken in as they arrive, whether or not anybody is reading. That takes no task and no cancel
scope, which makes it safe to leave in any way.
"""

import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import trio
from trio_util import AsyncValue

from killcord.decoding.decoder import Decoded
from killcord.offloading import to_the_end
from killcord.runtime.job import Admitted, Delivery, Submission, is_last
from killcord.runtime.request_state import Inbox, RequestState
from killcord.runtime.runtime import RELEASE_SECONDS, Runtime
from killcord.values.errors import EngineUnavailable, KillcordError, ReplyCancelled, ReplyClosed
from killcord.values.events import Event
from killcord.values.requests import Request
from killcord.values.status import Outcome

_WATCH_SECONDS = 1.0
_LINES_AT_ONCE = 64  # of the log, between which other tasks run


class RequestScope:
    def __init__(self, runtime: Runtime, requests: Sequence[Request], name: str | None, owner: str) -> None:
        self.states: list[RequestState] = []  # once they are accepted
        self._runtime = runtime
        self._requests = requests
        self._name = name or secrets.token_hex(12)
        self._owner = owner
        self._created_at = time.monotonic()
        self._submission: Submission | None = None
        self._held = AsyncValue(
            sum(request.n for request in requests)
        )  # choices that the worker has not let go
        self._unread: dict[Inbox, int] = {}
        self._changed = trio.lowlevel.ParkingLot()
        self._over = trio.Event()  # no more events will come
        self._error: KillcordError | None = None
        self._ending: tuple[Outcome, str] = ("cancelled", "left")  # of the requests that do not finish
        self._closed = False

    @property
    def places(self) -> int:
        return min(self._held.value, self._runtime.info.slots)

    async def open(self) -> None:
        """Everything that can be refused is refused here, before any work is queued."""
        runtime = self._runtime
        await trio.lowlevel.checkpoint_if_cancelled()
        runtime.join(self)
        try:
            each = await runtime.preparer.prepare(self._requests, runtime.info.ctx, self._owner)
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check()
            shared = runtime.info, runtime.preparer.vocabulary
            for index, (request, (prepared, lease)) in enumerate(zip(self._requests, each, strict=True)):
                own = index, f"{self._name}/{index}" if index else self._name, self._owner, self._created_at
                self.states.append(RequestState(*own, request, prepared, lease, *shared))
            choices = ((state, choice) for state in self.states for choice in range(state.request.n))
            runtime.worker.submit(submission := Submission(deque(choices), self._on_update))
        except BaseException:
            runtime.leave(self)
            raise
        self._submission = submission
        runtime.outcomes["started"] += len(self.states)
        if not self.states:
            self._over.set()

    async def close(self) -> None:
        self._closed = True
        self._stop("cancelled", "left")
        try:
            await to_the_end(self._wind_up)
        finally:
            self._runtime.leave(self)
            # These refer back to us, and would keep all until the garbage collector came.
            self._submission = self._error = None

    async def _wind_up(self) -> None:
        for state in self.states:
            self._runtime.conclude(state, *self._ending)
            if (state.index + 1) % _LINES_AT_ONCE == 0:
                await trio.lowlevel.checkpoint()
        if self._held.value and not self._runtime.problem():
            with trio.move_on_after(RELEASE_SECONDS):
                await self._held.wait_value(0)

    def cancel(self, cause: str) -> None:
        self._stop("cancelled", cause, ReplyCancelled(cause))

    def fail(self, error: KillcordError, culprit: RequestState | None = None) -> None:
        """Fail one request and cancel the others, or with no culprit fail them all."""
        cause = "unavailable" if isinstance(error, EngineUnavailable) else "generation_failed"
        if culprit:
            self._runtime.conclude(culprit, "failed", cause)
            self._stop("cancelled", "group_failed", error)
        else:
            self._stop("failed", cause, error)

    async def receive(self) -> list[tuple[int, Event]]:
        """Wait for events, and take all that are there, each with its request's index. Empty at the end."""
        if self._unread or self._over.is_set():
            await trio.lowlevel.checkpoint()
        while not (self._unread or self._over.is_set()):
            await self._watching(self._changed.park)
        if self._closed or not self._unread:
            self._check()
        events = [(index, event) for inbox, index in self._unread.items() for event in inbox.read()]
        self._unread.clear()
        return events

    async def wait(self) -> None:
        await self._watching(self._over.wait)
        while not self._over.is_set():
            await self._watching(self._over.wait)

    async def finished(self) -> list[RequestState]:
        await self.wait()
        self._check()
        return self.states

    def check_open(self) -> None:
        if self._closed:
            raise ReplyClosed("this reply's `async with` block has ended, and its work has stopped")

    async def _watching(self, wait: Callable[[], Awaitable[None]]) -> None:
        """A hung worker cannot say so, and its readers would wait for ever."""
        if problem := self._runtime.problem():
            self.fail(EngineUnavailable(problem))
            await trio.lowlevel.checkpoint()
        else:
            with trio.move_on_after(_WATCH_SECONDS):
                await wait()

    def _check(self) -> None:
        self.check_open()
        if self._error:
            raise self._error

    def _on_update(self, delivery: Delivery) -> None:
        submission, index, choice, update, made_at = delivery
        state = self.states[index]
        if is_last(update):
            self._held.value -= 1
        if cancelled_at := submission.cancelled_at:
            if is_last(update):
                self._runtime.tell("freed", time.monotonic() - cancelled_at)
        elif isinstance(update, Admitted):
            state.admitted, state.admitted_at = state.admitted or update, state.admitted_at or made_at
        elif isinstance(update, Decoded):
            self._take(state, choice, update, made_at)
        elif update:
            self.fail(update, state)

    def _take(self, state: RequestState, choice: int, decoded: Decoded, made_at: float) -> None:
        inbox = state.inboxes[choice]
        self._runtime.tell(
            "gap" if inbox.updated_at else "first_token", made_at - (inbox.updated_at or state.created_at)
        )
        state.take(choice, decoded, made_at)
        if decoded.events:
            self._unread[inbox] = state.index
        if decoded.cause and not state.unfinished:
            self._runtime.conclude(state, "finished", decoded.cause)
        if not self._held.value:
            self._over.set()
        self._changed.unpark_all()

    def _stop(self, outcome: Outcome, cause: str, error: KillcordError | None = None) -> None:
        """Only the first requests are logged here. There can be thousands more, which `close` sees to."""
        if self._over.is_set():
            return
        self._ending, self._error = (outcome, cause), error
        self._over.set()
        self._changed.unpark_all()
        if submission := self._submission:
            for job in self._runtime.worker.cancel(submission):
                self._on_update(job.delivery(None))
            self._held.value -= len(submission.backlog)
            for state in self.states[:_LINES_AT_ONCE]:
                self._runtime.conclude(state, outcome, cause)
