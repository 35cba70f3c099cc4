"""The thread that owns the backend: drop cancelled jobs, plan, compute, sample, hand over."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, count

import trio

from killcord.backend.protocol import Backend, Rows, StepInterrupted
from killcord.cache.operations import Checkpoint
from killcord.runtime.job import Job, Seating, Update
from killcord.runtime.memory import carry_out
from killcord.runtime.outbox import Outbox
from killcord.runtime.responding import Responding, failed
from killcord.scheduling.plan import Plan
from killcord.scheduling.scheduler import Scheduler
from killcord.values.errors import EngineUnavailable
from killcord.values.sequence import Sequence
from killcord.values.settings import Settings
from killcord.values.status import CacheStatus, LiveRequest, Phase

logger = logging.getLogger("killcord.worker")

_STALL_FACTOR = 10  # a step is not hung until it has also taken this many times its forecast
_LEAST_PATIENCE = 0.005  # a step waits for grammars this long, or as long as it took itself


@dataclass(frozen=True, slots=True)
class Snapshot:
    requests: list[LiveRequest]
    cache: CacheStatus
    counts: Counter[str]
    most_steps_after_cancel: int


@dataclass(frozen=True, slots=True)
class _Step:
    plan: Plan
    jobs: list[Job]
    started_at: float


class Worker:
    """Public methods are for the trio thread. The lock is never held while the backend computes."""

    def __init__(self, backend: Backend, scheduler: Scheduler, settings: Settings) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._stall_seconds = settings.stall_seconds
        self._outbox = Outbox(settings.delivery_seconds)
        self._lock = threading.Condition(threading.Lock())
        self._jobs: dict[Sequence, Job] = {}
        self._seated: dict[Job, Seating] = {}
        self._responding = Responding()  # which only this thread touches
        self._gone: list[Job] = []  # and has yet to hear of
        self._step: _Step | None = None
        self._counts = Counter[str]()
        self._most_steps_after_cancel = 0
        self._ended: str | None = None
        self._memory_in_doubt = False
        self._stopped = threading.Event()
        self._stopped_at = 0.0
        # A daemon, so that a hung backend cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="killcord-worker", daemon=True)
        self._thread.start()

    def submit(self, jobs: list[Job]) -> None:
        with self._lock:
            if self._ended:
                raise EngineUnavailable(self._ended)
            for job in jobs:
                self._jobs[job.sequence] = job
                self._scheduler.submit(job.sequence)
                step = self._step
                if step and self._scheduler.gives_way(
                    step.plan, time.monotonic() - step.started_at, job.sequence
                ):
                    self._backend.set_interrupt(True)
            self._lock.notify()

    def cancel(self, job: Job) -> bool:
        """Set the job's token. True if it was only waiting: then it is gone now, with no last update."""
        with self._lock:
            job.token.set()
            if job.sequence in self._scheduler.waiting:
                self._remove(job)
                self._lock.notify()
                return True
            # An interrupt hits the whole batch, so it is only for a step that nobody waits for.
            unwanted = self._step and all(member.token.is_set for member in self._step.jobs)
            if unwanted and self._backend.info.interruptible:
                self._backend.set_interrupt(True)
            return False

    def problem(self) -> str | None:
        if self._ended or (step := self._step) is None:
            return self._ended
        elapsed = time.monotonic() - step.started_at
        if elapsed > max(self._stall_seconds, _STALL_FACTOR * step.plan.expected_seconds):
            return f"the backend has been stuck in one step for {elapsed:.1f} s"
        return None

    def snapshot(self) -> Snapshot:
        with self._lock:
            live: list[tuple[Sequence, Phase]] = []
            live += ((s, "decode" if s.streaming else "prefill") for s in self._scheduler.running)
            live += (
                (s, "paused" if self._jobs[s].admitted_at else "waiting") for s in self._scheduler.waiting
            )
            requests = [_describe(self._jobs[sequence], phase) for sequence, phase in live]
            cache = self._scheduler.cache
            return Snapshot(
                requests, cache.status(), self._counts + cache.counts, self._most_steps_after_cancel
            )

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    async def stop(self, patience: float) -> None:
        """End the thread, which closes the backend as it goes, however late that is."""
        if not self._stopped.is_set():
            with self._lock:
                self._ended = self._ended or "the engine is closed"
                self._backend.set_interrupt(True)
                self._lock.notify()
            self._stopped.set()
            self._stopped_at = time.monotonic()
        await trio.to_thread.run_sync(self._thread.join, self._stopped_at + patience - time.monotonic())
        if self._thread.is_alive():
            logger.warning("The backend is still in a step; its memory stays in use until that ends.")

    def _run(self) -> None:
        try:
            while step := self._next_step():
                self._outbox.send_unless_next_step_fits(step.plan.expected_seconds, len(step.jobs))
                self._compute(step)
        except EngineUnavailable as error:  # The backend says that it cannot go on.
            logger.error("%s", error)
            with self._lock:
                self._ended = str(error)
        except Exception as error:
            logger.exception("The worker thread failed.")
            with self._lock:
                self._ended = f"the worker thread failed: {error!r}"
        with self._lock:
            self._step = None
            for job in self._jobs.values():
                self._outbox.add(job, Update(error=EngineUnavailable(self._ended), released=True))
            for job in (*self._gone, *self._jobs.values()):
                self._responding.drop(job)
            self._jobs.clear()
            self._scheduler.running.clear()
            self._scheduler.waiting.clear()
            self._scheduler.cache.clear()
        self._outbox.send()
        self._stopped.wait()  # Until then, other threads may be using the tokenizer.
        self._backend.close()

    def _next_step(self) -> _Step | None:
        with self._lock:
            self._step = None
            while not self._ended:
                for job in [self._jobs[s] for s in self._scheduler.running if self._jobs[s].token.is_set]:
                    self._release(job, Update(released=True))
                self._take_late_updates()
                plan = self._scheduler.plan()
                if plan.work or plan.operations:
                    self._backend.set_interrupt(False)
                    self._step = _Step(plan, [self._jobs[s] for s, _ in plan.work], time.monotonic())
                    self._seat(self._step)
                    return self._step
                self._outbox.send()
                self._lock.wait(_LEAST_PATIENCE / 5 if self._responding.awaited else None)
        return None

    def _take_late_updates(self) -> None:
        """A job whose grammar has yet to answer has no token pending, so the steps pass it by."""
        late = [job for job in self._responding.awaited if not job.sequence.pending]
        for job, update in self._responding.finish(late, 0).items():
            if update.samples:
                job.sequence.append([sample.token for sample in update.samples])
            self._pass_on(job, update)
        while self._gone:
            self._responding.drop(self._gone.pop())

    def _compute(self, step: _Step) -> None:
        plan = step.plan
        if not self._prepare_memory(step) or not plan.work:
            return
        began = time.monotonic()
        try:
            try:
                chunks = plan.chunks
                rows = (
                    self._backend.shortlist(chunks) if plan.shortlists else Rows(self._backend.step(chunks))
                )
            finally:
                self._count_waste(step)
        except StepInterrupted:
            return  # It left no trace, and the next plan knows why.
        except EngineUnavailable:
            raise
        except Exception as error:
            logger.exception("The backend failed in a step.")
            # llama.cpp moves recurrent states about in a step, those of sequences outside it too.
            self._fail(step, error, start_over=self._backend.info.needs_checkpoints)
            return

        updates = self._respond(step, rows, max(_LEAST_PATIENCE, time.monotonic() - began))
        sampled = {job.sequence: [one.token for one in update.samples] for job, update in updates.items()}
        with self._lock:
            self._scheduler.commit(plan, time.monotonic() - began, sampled)
            self._counts.update(steps=1, prompt_tokens=plan.load.prompt_tokens)
            for job, update in updates.items():
                self._pass_on(job, update)

    def _respond(self, step: _Step, rows: Rows, patience: float) -> dict[Job, Update]:
        ends = accumulate(chunk.outputs for _, chunk in step.plan.work)
        begun = {
            job: self._responding.begin(job, job.respond(rows.between(end - chunk.outputs, end), sequence))
            for job, (sequence, chunk), end in zip(step.jobs, step.plan.work, ends, strict=True)
            if chunk.outputs and job not in self._responding.awaited  # as after a pause
        }
        updates = self._responding.finish([job for job, update in begun.items() if not update], patience)
        return {job: made for job, update in begun.items() if (made := update or updates.get(job))}

    def _pass_on(self, job: Job, update: Update) -> None:
        self._counts["generated_tokens"] += len(update.samples)
        if update.released:
            self._release(job, update)
        else:
            self._outbox.add(job, update)

    def _seat(self, step: _Step) -> None:
        running = set(self._scheduler.running)
        for job in [job for job in self._seated if job.sequence not in running]:
            self._unseat(job)
        for job in step.jobs:
            if job not in self._seated:
                taken = {seating.slot for seating in self._seated.values()}
                self._seated[job] = Seating(
                    next(slot for slot in count() if slot not in taken), time.monotonic()
                )
                job.seatings.append(self._seated[job])
                job.admitted_at = job.admitted_at or step.started_at

    def _unseat(self, job: Job) -> None:
        if seating := self._seated.pop(job, None):
            seating.ended_at = time.monotonic()

    def _count_waste(self, step: _Step) -> None:
        """The promise, measured: what was computed for jobs that nobody waits for."""
        for job, (_, chunk) in zip(step.jobs, step.plan.work, strict=True):
            if job.token.is_set:
                with self._lock:
                    job.steps_after_cancel += 1
                    self._counts["abandoned_tokens"] += len(chunk.tokens)
                    self._most_steps_after_cancel = max(self._most_steps_after_cancel, job.steps_after_cancel)

    def _prepare_memory(self, step: _Step) -> bool:
        try:
            carry_out(step.plan.operations, self._backend, self._on_saved)
        except Exception as error:
            if self._memory_in_doubt or isinstance(error, EngineUnavailable):
                raise
            logger.exception("The backend failed to rearrange its memory, so the cache is emptied.")
            self._memory_in_doubt = True
            self._fail(step, error, start_over=True)
            return False
        self._memory_in_doubt = False
        return True

    def _on_saved(self, checkpoint: Checkpoint, state: bytes) -> None:
        with self._lock:
            self._scheduler.cache.saved(checkpoint, state)

    def _fail(self, step: _Step, error: Exception, *, start_over: bool) -> None:
        with self._lock:
            for job in step.jobs:
                self._release(job, failed(error))
            if start_over:
                self._scheduler.start_over()

    def _release(self, job: Job, update: Update) -> None:
        self._remove(job, keep=update.error is None)
        self._outbox.add(job, update)

    def _remove(self, job: Job, *, keep: bool = True) -> None:
        self._scheduler.remove(job.sequence, keep=keep and job.worth_caching)
        if not job.worth_caching:
            self._scheduler.cache.forget_if_unused(job.sequence.namespace)
        self._unseat(job)
        del self._jobs[job.sequence]
        if job.lease:
            self._gone.append(job)


def _describe(job: Job, phase: Phase) -> LiveRequest:
    sequence = job.sequence
    age = time.monotonic() - job.created_at
    return LiveRequest(
        job.request_id, job.choice, phase, sequence.prompt_length, sequence.computed, sequence.generated, age
    )
