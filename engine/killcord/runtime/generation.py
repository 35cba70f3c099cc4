"""Requests that live and die together: one scope, any number of choices.

Tokens become events as they arrive, whether or not anybody is reading, so a stop string ends the
work at once. That takes no task and no cancel scope, which makes it safe to leave in any way.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import trio

from killcord.offloading import to_the_end
from killcord.runtime.job import Job, Update
from killcord.runtime.records import spans_of
from killcord.runtime.run import Run, Strand
from killcord.runtime.runtime import RELEASE_SECONDS, Runtime
from killcord.runtime.strands import make_strand
from killcord.values.errors import (
    EngineUnavailable,
    GenerationFailed,
    KillcordError,
    ReplyCancelled,
    ReplyClosed,
)
from killcord.values.events import Event
from killcord.values.requests import Request
from killcord.values.status import LiveRequest, Outcome, Span

logger = logging.getLogger("killcord.generation")

_WATCH_SECONDS = 1.0
_LINES_AT_ONCE = 64  # of the log, between which other tasks run


class Generation:
    def __init__(self, runtime: Runtime, requests: Sequence[Request], name: str | None, owner: str) -> None:
        name = name or secrets.token_hex(12)
        self.runs = [Run(i, request, f"{name}/{i}" if i else name) for i, request in enumerate(requests)]
        self._runtime = runtime
        self._records = runtime.records
        self._owner = owner
        # At most a set of slots' worth is with the worker, so a large group does not fill the queue.
        self._backlog = deque((run, choice) for run in self.runs for choice in range(run.request.n))
        self._submitted: dict[Job, Strand] = {}
        self._unfinished = len(self._backlog)
        self._unread: dict[Strand, None] = {}
        self._changed = trio.lowlevel.ParkingLot()
        self._over = trio.Event()  # no more events will come
        self._error: KillcordError | None = None
        self._ending: tuple[Outcome, str] = ("cancelled", "left")  # of the requests that do not finish
        self._closed = False
        if not requests:
            self._over.set()

    @property
    def places(self) -> int:
        return min(len(self._backlog) + len(self._submitted), self._runtime.info.slots)

    def unsubmitted(self) -> list[LiveRequest]:
        now = time.monotonic()
        return [
            LiveRequest(run.id, choice, "waiting", run.prompt_tokens, 0, 0, now - run.created_at)
            for run, choice in self._backlog
        ]

    def spans(self) -> list[Span]:
        return [span for strand in self._submitted.values() for span in spans_of(strand)]

    async def open(self) -> None:
        """Everything that can be refused is refused here, before any work is queued."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._runtime.join(self)
        try:
            readied = await self._runtime.texts.ready(
                [run.request for run in self.runs], self._runtime.info.ctx, self._owner
            )
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check()
        except BaseException:
            self._runtime.leave(self)
            raise
        for run, ready in zip(self.runs, readied, strict=True):
            run.ready = ready
        self._records.counts["started"] += len(self.runs)
        self._submit()

    async def close(self) -> None:
        self._closed = True
        self._stop("cancelled", "left")
        try:
            await to_the_end(self._wind_up)
        finally:
            self._runtime.leave(self)
            # These refer back to us, and would keep their buffers until the garbage collector came.
            self._unread.clear()
            for run in self.runs:
                run.strands.clear()

    async def _wind_up(self) -> None:
        for run in self.runs:
            self._records.conclude(run, *self._ending)
            if (run.index + 1) % _LINES_AT_ONCE == 0:
                await trio.lowlevel.checkpoint()
        with trio.move_on_after(RELEASE_SECONDS):
            while self._submitted and not self._runtime.problem():
                await self._changed.park()

    def cancel(self, cause: str) -> None:
        if not self._over.is_set():
            self._error = ReplyCancelled(cause)
            self._stop("cancelled", cause)

    def fail(self, error: KillcordError, culprit: Run | None = None) -> None:
        """Fail one request and cancel the others, or with no culprit fail them all."""
        if not self._over.is_set():
            self._error = error
            cause = "unavailable" if isinstance(error, EngineUnavailable) else "generation_failed"
            if culprit:
                self._records.conclude(culprit, "failed", cause)
                self._stop("cancelled", "group_failed")
            else:
                self._stop("failed", cause)

    async def receive(self) -> list[tuple[int, Event]]:
        """Wait for events, and take all that are there, each with its request's index. Empty at the end."""
        if self._unread or self._over.is_set():
            await trio.lowlevel.checkpoint()
        while not (self._unread or self._over.is_set()):
            await self._watching(self._changed.park)
        if self._closed or not self._unread:
            self._check()
        events: list[tuple[int, Event]] = []
        for strand in self._unread:
            events += ((strand.run.index, event) for event in strand.read())
        self._unread.clear()
        return events

    async def wait(self) -> None:
        await self._watching(self._over.wait)
        while not self._over.is_set():
            await self._watching(self._over.wait)

    async def finished_runs(self) -> list[Run]:
        await self.wait()
        self._check()
        return self.runs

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

    def _submit(self) -> None:
        if not self._backlog:
            return
        runtime, jobs = self._runtime, []
        while self._backlog and len(self._submitted) < runtime.info.slots:
            run, choice = self._backlog.popleft()
            strand = make_strand(run, choice, self._owner, runtime, self._on_update)
            run.strands.append(strand)
            self._submitted[strand.job] = strand
            jobs.append(strand.job)
        try:
            runtime.worker.submit(jobs)
        except EngineUnavailable as error:
            self._submitted.clear()
            self.fail(error)

    def _on_update(self, job: Job, update: Update, made_at: float) -> None:
        if (
            strand := self._submitted.pop(job, None) if update.released else self._submitted.get(job)
        ) is None:
            return
        try:
            if not job.token.is_set:
                self._take(strand, update, made_at)
            if update.released:
                self._records.released(strand)
                self._submit()
        except Exception as error:  # Raised from here, it would end the whole trio program.
            logger.exception("A reply could not be assembled.")
            self.fail(GenerationFailed(f"the reply could not be assembled: {error!r}"))
        self._changed.unpark_all()

    def _take(self, strand: Strand, update: Update, made_at: float) -> None:
        if update.error:
            self.fail(update.error, strand.run)
            return
        self._records.output(strand, made_at)
        strand.vector = update.vector
        if assembler := strand.assembler:
            for count, sample in enumerate(update.samples, 1):
                if not assembler.finished:
                    assembler.feed(sample, update.cause if count == len(update.samples) else None)
            if len(assembler.events) > strand.events_read:
                strand.merge_unread()
                self._unread[strand] = None
        if cause := strand.cause:
            self._unfinished -= 1
            self._cancel([strand.job])
            if strand.run.complete:
                self._records.conclude(strand.run, "finished", cause)
            if not self._unfinished:
                self._over.set()

    def _stop(self, outcome: Outcome, cause: str) -> None:
        """Only the requests under way are logged here. There can be thousands more, which `close` sees to."""
        if not self._over.is_set():
            self._ending = outcome, cause
        self._over.set()
        self._backlog.clear()
        for run in [*self.runs[:_LINES_AT_ONCE], *(strand.run for strand in self._submitted.values())]:
            self._records.conclude(run, *self._ending)
        self._cancel(list(reversed(self._submitted)))  # the waiting first, or they take the freed slots
        self._changed.unpark_all()

    def _cancel(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job in self._submitted and self._runtime.worker.cancel(job):
                self._records.released(self._submitted.pop(job))
        self._submit()
