"""Requests that live and die together: one scope, any number of choices.

Tokens become events as they arrive, whether or not anybody is reading, so a stop string ends the
work at once. That takes no task and no cancel scope, which makes it safe to leave in any way.
"""

import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import trio

from killcord.chat.assembly import Assembler
from killcord.errors import EngineUnavailable, GenerationFailed, KillcordError, ReplyClosed
from killcord.events import Event, FinishCause, Result, merged
from killcord.generation.run import Run, Strand
from killcord.generation.runtime import RELEASE_SECONDS, Runtime
from killcord.requests import Request
from killcord.sampling.sampler import Sampler
from killcord.scheduling.sequence import Sequence as TokenSequence
from killcord.status import LiveRequest
from killcord.worker.job import Job, Update

logger = logging.getLogger("killcord.generation")

_WATCH_SECONDS = 1.0
_LAG = 32  # a reader this many events behind gets them merged; others get one for each token


class Generation:
    def __init__(self, runtime: Runtime, requests: Sequence[Request]) -> None:
        self.runs = [Run(index, request) for index, request in enumerate(requests)]
        self._over = trio.Event()  # no more events will come
        self._runtime = runtime
        # At most a set of slots' worth is with the worker, so a large group does not fill the queue.
        self._backlog = deque((run, choice) for run in self.runs for choice in range(run.request.n))
        self._submitted: dict[Job, Strand] = {}
        self._unfinished = len(self._backlog)
        self._unread: dict[Strand, None] = {}
        self._changed = trio.lowlevel.ParkingLot()
        self._error: KillcordError | None = None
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

    async def open(self) -> None:
        """Everything that can be refused is refused here, before any work is queued."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._runtime.join(self)
        try:
            requests = [run.request for run in self.runs]
            prepared = await self._runtime.texts.prepare(requests, self._runtime.info.ctx)
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check()
        except BaseException:
            self._runtime.leave(self)
            raise
        for run, its_own in zip(self.runs, prepared, strict=True):
            run.prepared = its_own
        self._runtime.outcomes["started"] += len(self.runs)
        self._submit()

    async def close(self) -> None:
        self._closed = True
        self._stop()
        try:
            with trio.move_on_after(RELEASE_SECONDS, shield=True):
                while self._submitted and not self._runtime.problem():
                    await self._changed.park()
        finally:
            self._runtime.leave(self)

    def fail(self, error: KillcordError, culprit: Run | None = None) -> None:
        """Fail one request and cancel the others, or with no culprit fail them all."""
        if not self._over.is_set():
            self._error = error
            for run in [culprit] if culprit else self.runs:
                run.conclude("failed", self._runtime.outcomes)
            self._stop()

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
            fresh = strand.assembler.events[strand.events_read :]
            strand.events_read += len(fresh)
            events += ((strand.run.index, event) for event in (merged(fresh) if len(fresh) > _LAG else fresh))
        self._unread.clear()
        return events

    async def wait(self) -> None:
        await self._watching(self._over.wait)
        while not self._over.is_set():
            await self._watching(self._over.wait)

    async def results(self) -> list[Result]:
        await self.wait()
        self._check()
        return [run.result() for run in self.runs]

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
        jobs = []
        while self._backlog and len(self._submitted) < self._runtime.info.slots:
            strand = self._strand(*self._backlog.popleft())
            self._submitted[strand.job] = strand
            jobs.append(strand.job)
        try:
            self._runtime.worker.submit(jobs)
        except EngineUnavailable as error:
            self._submitted.clear()
            self.fail(error)

    def _strand(self, run: Run, choice: int) -> Strand:
        request, info, tokenizer = run.request, self._runtime.info, self._runtime.tokenizer
        assert run.prepared is not None
        limit = request.max_tokens or info.default_max_tokens
        cause: FinishCause = "max_tokens" if request.max_tokens else "default_cap"
        if limit > info.ctx - run.prompt_tokens:
            limit, cause = info.ctx - run.prompt_tokens, "context_full"
        sampler = Sampler(request, choice, tokenizer.end_tokens)
        namespace = (run.id,) if request.namespace is None else request.namespace
        repeatable = request.seed is not None or request.temperature == 0
        sequence = TokenSequence(run.prepared.prompt, limit, namespace, repeatable)
        job = Job(run.id, choice, sequence, sampler, cause, self._on_update, run.created_at)
        run.strands.append(
            Strand(
                run, job, Assembler(request, run.prepared, f"{run.id}/{choice}", choice, tokenizer, sequence)
            )
        )
        return run.strands[-1]

    def _on_update(self, job: Job, update: Update) -> None:
        strand = self._submitted.pop(job, None) if update.released else self._submitted.get(job)
        try:
            if strand and not job.token.is_set:
                self._take(strand, update)
            if update.released:
                self._submit()
        except Exception as error:  # Raised from here, it would end the whole trio program.
            logger.exception("A reply could not be assembled.")
            self.fail(GenerationFailed(f"the reply could not be assembled: {error!r}"))
        self._changed.unpark_all()

    def _take(self, strand: Strand, update: Update) -> None:
        run, assembler = strand.run, strand.assembler
        if update.error:
            self.fail(update.error, run)
        elif update.sample:
            run.first_token_at = run.first_token_at or time.monotonic()
            assembler.feed(update.sample, update.cause)
            if len(assembler.events) > strand.events_read:
                self._unread[strand] = None
            if assembler.finished:
                self._unfinished -= 1
                self._cancel([strand.job])
                if run.complete:
                    run.conclude("finished", self._runtime.outcomes)
                if not self._unfinished:
                    self._over.set()

    def _stop(self) -> None:
        self._over.set()
        self._backlog.clear()
        self._cancel(list(reversed(self._submitted)))  # the waiting first, or they take the freed slots
        for run in self.runs:
            run.conclude("cancelled", self._runtime.outcomes)
        self._changed.unpark_all()

    def _cancel(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job in self._submitted and self._runtime.worker.cancel(job):
                del self._submitted[job]
        self._submit()
