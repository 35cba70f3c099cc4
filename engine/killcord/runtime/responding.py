"""Drives what jobs make of a step's output. A grammar that is slow to answer holds up only its own job."""

import time
from collections.abc import Collection

from killcord.grammar.processes import Answer, wait_for_any
from killcord.grammar.protocol import Asking
from killcord.runtime.job import Job, Update
from killcord.values.errors import GenerationFailed, KillcordError


class Responding:
    def __init__(self) -> None:
        self.awaited: dict[Job, tuple[Asking[Update], Answer]] = {}

    def begin(self, job: Job, responding: Asking[Update]) -> Update | None:
        """None while it waits for an answer."""
        return self._advance(job, responding, None)

    def finish(self, jobs: Collection[Job], seconds: float) -> dict[Job, Update]:
        """The updates of those of the waiting jobs that get their answers in this time."""
        updates: dict[Job, Update] = {}
        deadline = time.monotonic() + seconds
        while answers := {job: self.awaited[job][1] for job in jobs if job not in updates}:
            wait_for_any(answers.values(), max(0, deadline - time.monotonic()))
            for job, answer in answers.items():
                if answer.arrived and (update := self._advance(job, self.awaited.pop(job)[0], answer.value)):
                    updates[job] = update
            if time.monotonic() >= deadline:
                break
        return updates

    def drop(self, job: Job) -> None:
        self.awaited.pop(job, None)
        if job.lease:
            job.lease.leave(job.choice)

    def _advance(self, job: Job, responding: Asking[Update], answer: object) -> Update | None:
        try:
            question = responding.throw(answer) if isinstance(answer, Exception) else responding.send(answer)
            assert job.lease
            self.awaited[job] = responding, job.lease.ask(job.choice, question)
        except StopIteration as end:
            update: Update = end.value
            return update
        except Exception as error:
            return failed(error)
        return None


def failed(error: Exception) -> Update:
    if isinstance(error, KillcordError):
        return Update(error=error, released=True)
    failure = GenerationFailed(f"the model failed: {error}")
    failure.__cause__ = error
    return Update(error=failure, released=True)
