"""The thread that owns the backend: drop cancelled jobs, plan, compute, decode, hand over."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import trio

from killcord.backend.protocol import Backend, NotRestored, Rows, StepInterrupted
from killcord.cache.blocks import Block
from killcord.cache.operations import Checkpoint, carry_out
from killcord.decoding.decoder import Decoded
from killcord.runtime.disk import DiskTier
from killcord.runtime.grammar_waits import Decodings, GrammarWaits
from killcord.runtime.job import Admitted, Delivery, Job, Submission, Update, failure, is_last
from killcord.runtime.outbox import Outbox
from killcord.runtime.timeline import SlotTimeline
from killcord.scheduling.scheduler import Plan, Scheduler
from killcord.values.errors import EngineUnavailable
from killcord.values.sequence import Sequence
from killcord.values.settings import Settings
from killcord.values.status import LiveRequest, Outcome, Span, Status, Totals

logger = logging.getLogger("killcord.worker")

_STALL_FACTOR = 10  # a step is not hung until it has also taken this many times its forecast
_SAVING_SECONDS = 2.0  # for the disk at the end, within the time that closing waits
_LEAST_PATIENCE = 0.005  # a step waits for grammars this long, or as long as it took itself


@dataclass(frozen=True, slots=True)
class _Step:
    plan: Plan
    jobs: list[Job]
    started_at: float

    @property
    def is_unwanted(self) -> bool:
        return all(job.submission.cancelled_at for job in self.jobs)


class Worker:
    """Public methods are for the trio thread. The lock is never held while the backend computes."""

    def __init__(
        self, backend: Backend, scheduler: Scheduler, settings: Settings, disk: DiskTier | None
    ) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._settings = settings
        self._outbox = Outbox(settings.delivery_seconds)
        self._lock = threading.Condition(threading.Lock())
        self._jobs: dict[Sequence, Job] = {}
        self._timeline = SlotTimeline()
        self._grammar_waits = GrammarWaits()  # only the worker thread touches it
        self._gone: list[Job] = []  # jobs whose grammars it has yet to give back
        self._step: _Step | None = None
        self._counts = Counter[str]()
        self._most_steps_after_cancel = 0
        self._ended: str | None = None
        self._memory_in_doubt = False
        self._stopped = threading.Event()
        self._stopped_at = 0.0
        self._disk = disk
        if disk:
            disk.on_news = self._wake
        # A daemon, so that a hung backend cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="killcord-worker", daemon=True)
        self._thread.start()

    def submit(self, submission: Submission) -> None:
        with self._lock:
            if self._ended:
                raise EngineUnavailable(self._ended)
            self._refill(submission)
            if step := self._step:
                elapsed = time.monotonic() - step.started_at
                if any(self._scheduler.gives_way(step.plan, elapsed, j.sequence) for j in submission.jobs):
                    self._backend.set_interrupt(True)
            self._lock.notify()

    def cancel(self, submission: Submission) -> list[Job]:
        """Set its token. Gives the jobs that were only waiting: they are gone now, with no last update."""
        with self._lock:
            submission.cancelled_at = time.monotonic()
            waiting = [job for job in submission.jobs if not job.sequence.has_slot]
            for job in waiting:
                self._remove(job, "cancelled")
            # An interrupt hits the whole batch, so it is only for a step that nobody waits for.
            if self._step and self._step.is_unwanted and self._backend.info.interruptible:
                self._backend.set_interrupt(True)
            self._lock.notify()
            return waiting

    def problem(self) -> str | None:
        if self._ended or (step := self._step) is None:
            return self._ended
        elapsed = time.monotonic() - step.started_at
        if elapsed > max(self._settings.stall_seconds, _STALL_FACTOR * step.plan.expected_seconds):
            return f"the backend has been stuck in one step for {elapsed:.1f} s"
        return None

    def status(self, outcomes: Counter[str], problem: str | None) -> Status:
        with self._lock:
            now, cache = time.monotonic(), self._scheduler.cache
            jobs = sorted(self._jobs.values(), key=lambda job: not job.sequence.has_slot)
            live = [
                LiveRequest(
                    job.request.id, job.choice, s.state, s.prompt_length, s.computed, s.generated, age
                )
                for job in jobs
                for s, age in [(job.sequence, now - job.request.created_at)]
                if s.state != "gone"
            ]
            live += (
                LiveRequest(
                    request.id, choice, "waiting", request.prompt_tokens, 0, 0, now - request.created_at
                )
                for submission in {job.submission: None for job in jobs if not job.submission.cancelled_at}
                for request, choice in submission.backlog
            )
            counts = outcomes + self._counts + cache.counts
            totals = Totals(**{name: counts[name] for name in Totals.__dataclass_fields__})
            return Status(tuple(live), cache.status(), totals, self._most_steps_after_cancel, problem)

    def timeline(self) -> list[Span]:
        with self._lock:
            return self._timeline.spans()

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
        problem, last_moment = None, 0.0
        try:
            while step := self._next_step():
                self._outbox.send_unless_next_step_fits(step.plan.expected_seconds, len(step.jobs))
                if self._prepare_memory(step) and step.jobs:
                    self._compute(step)
            self._save_the_rest(last_moment := time.monotonic() + _SAVING_SECONDS)
        except EngineUnavailable as error:  # The backend says that it cannot go on.
            logger.error("%s", problem := str(error))
        except Exception as error:
            logger.exception("The worker thread failed.")
            problem = f"the worker thread failed: {error!r}"
        with self._lock:
            self._ended, self._step = problem or self._ended, None
            for job in self._jobs.values():
                self._timeline.unseat(job, "failed")
                self._outbox.add(job, EngineUnavailable(self._ended))
                job.submission.jobs.clear()
            for job in (*self._gone, *self._jobs.values()):
                self._grammar_waits.drop(job)
            self._jobs.clear()
            self._scheduler.cache.clear(blocks_too=True)
        self._outbox.send()
        if self._disk:
            self._disk.close(last_moment - time.monotonic())
        self._stopped.wait()  # Until then, other threads may be using the tokenizer.
        self._backend.close()

    def _wake(self) -> None:
        with self._lock:
            self._lock.notify()

    def _save_the_rest(self, last_moment: float) -> None:
        cache = self._scheduler.cache
        while time.monotonic() < last_moment:
            with self._lock:
                cache.save_ahead()
                if not (operations := cache.take_operations() if self._disk else []):
                    if not cache.has_unsaved:
                        return
                    self._lock.wait(_LEAST_PATIENCE)
            carry_out(operations, self._backend, self._on_saved)

    def _next_step(self) -> _Step | None:
        with self._lock:
            self._step = None
            while not self._ended:
                for job in [self._jobs[sequence] for sequence in self._scheduler.admission.running]:
                    if job.submission.cancelled_at:
                        self._pass_on(job, None)
                self._take_late_tokens()
                plan = self._scheduler.plan()
                if plan.work or plan.operations:
                    self._backend.set_interrupt(False)
                    self._step = _Step(
                        plan, [self._jobs[sequence] for sequence in plan.work], time.monotonic()
                    )
                    for job in self._timeline.seat(self._step.jobs):
                        assert job.sequence.report
                        self._pass_on(job, Admitted(job.sequence.cached, job.sequence.report))
                    return self._step
                self._outbox.send()
                self._lock.wait(_LEAST_PATIENCE / 5 if self._grammar_waits.waiting else None)
        return None

    def _take_late_tokens(self) -> None:
        """A job whose grammar has yet to answer has no token pending, so the steps pass it by."""
        late = [
            job for job in self._grammar_waits.waiting if job.sequence.has_slot and not job.sequence.pending
        ]
        for job, update in self._grammar_waits.resume(late, 0).items() if late else ():
            if isinstance(update, Decoded):
                self._scheduler.commit_late(job.sequence, update.tokens)
            self._pass_on(job, update)
        while self._gone:
            self._grammar_waits.drop(self._gone.pop())

    def _prepare_memory(self, step: _Step) -> bool:
        began = time.monotonic()
        try:
            carry_out(step.plan.operations, self._backend, self._on_saved)
        except NotRestored as error:  # Nobody need fail: without the blocks it cannot happen again.
            logger.warning("%s, so the cache is emptied.", error)
            with self._lock:
                self._scheduler.admission.start_over(blocks_too=True)
            return False
        except Exception as error:
            if self._memory_in_doubt or isinstance(error, EngineUnavailable):
                raise
            logger.exception("The backend failed to rearrange its memory, so the cache is emptied.")
            self._memory_in_doubt = True
            self._fail(step, error, start_over=True)
            return False
        self._memory_in_doubt = False
        if step.plan.operations:
            self._scheduler.cache.tiers.learn(step.plan.operations, time.monotonic() - began)
        return True

    def _on_saved(self, what: Checkpoint | Block, data: bytes) -> None:
        with self._lock:
            self._scheduler.cache.saved(what, data)

    def _compute(self, step: _Step) -> None:
        plan, backend, began = step.plan, self._backend, time.monotonic()
        try:
            if plan.inquiries:
                self._propose(step)
                began = time.monotonic()
            rows = backend.shortlist(plan.chunks) if plan.shortlists else Rows(backend.step(plan.chunks))
        except StepInterrupted:
            return  # It left no trace, and the next plan knows why.
        except EngineUnavailable:
            raise
        except Exception as error:
            logger.exception("The backend failed in a step.")
            # llama.cpp moves recurrent states about in a step, those of sequences outside it too.
            self._fail(step, error, start_over=backend.info.needs_checkpoints)
            return
        finally:
            self._count_waste(step)

        updates = self._decode(step, rows, max(_LEAST_PATIENCE, time.monotonic() - began))
        sampled = {job.sequence: made.tokens for job, made in updates.items() if isinstance(made, Decoded)}
        with self._lock:
            self._scheduler.commit(plan, time.monotonic() - began, sampled)
            self._counts.update(steps=1, prompt_tokens=plan.load.prompt_tokens)
            for job, update in updates.items():
                self._pass_on(job, update)

    def _propose(self, step: _Step) -> None:
        """A newcomer is not kept waiting for guesses either."""
        began, admission = time.monotonic(), self._scheduler.admission
        waiting = len(admission.waiting)
        proposals = self._backend.propose(
            list(step.plan.inquiries.values()),
            lambda: bool(self._ended) or step.is_unwanted or len(admission.waiting) > waiting,
        )
        if self._ended or step.is_unwanted:
            raise StepInterrupted
        with self._lock:
            self._scheduler.take_proposals(step.plan, proposals, time.monotonic() - began)

    def _decode(self, step: _Step, rows: Rows, patience: float) -> Decodings:
        outputs = [chunk.outputs for chunk in step.plan.work.values()]
        decoders = {
            job: job.decode(rows.between(end - count, end))
            for job, count, end in zip(step.jobs, outputs, accumulate(outputs), strict=True)
            if count and job not in self._grammar_waits.waiting  # as after a pause
        }
        return self._grammar_waits.run(decoders, patience)

    def _count_waste(self, step: _Step) -> None:
        """The promise, measured: what was computed for jobs that nobody waits for."""
        for job in step.jobs:
            if job.submission.cancelled_at:
                with self._lock:
                    job.steps_after_cancel += 1
                    self._counts["abandoned_tokens"] += len(step.plan.work[job.sequence].tokens)
                    self._most_steps_after_cancel = max(self._most_steps_after_cancel, job.steps_after_cancel)

    def _fail(self, step: _Step, error: Exception, *, start_over: bool) -> None:
        with self._lock:
            for job in step.jobs:
                self._pass_on(job, failure(error))
            if start_over:
                self._scheduler.admission.start_over()

    def _pass_on(self, job: Job, update: Update) -> None:
        outcome: Outcome = "failed" if update else "cancelled"
        if isinstance(update, Decoded):
            outcome = "finished"
            self._counts["generated_tokens"] += len(update.tokens)
            self._timeline.note_token(job)
        if is_last(update):
            self._remove(job, outcome)
        self._outbox.add(job, update)

    def _remove(self, job: Job, outcome: Outcome) -> None:
        self._scheduler.remove(job.sequence, keep=outcome != "failed")
        self._timeline.unseat(job, outcome)
        del self._jobs[job.sequence], job.submission.jobs[job]
        if job.request.lease:
            self._gone.append(job)
        self._refill(job.submission)

    def _refill(self, submission: Submission) -> None:
        while (
            submission.backlog
            and len(submission.jobs) < self._backend.info.slots
            and not submission.cancelled_at
        ):
            request, choice = submission.backlog.popleft()
            try:
                job = Job(submission, request, choice, *request.begin(choice))
            except Exception as error:
                self._outbox.add_failure(Delivery(submission, request.index, choice, failure(error), 0))
                continue
            self._jobs[job.sequence], submission.jobs[job] = job, None
            self._scheduler.admission.add(job.sequence)
