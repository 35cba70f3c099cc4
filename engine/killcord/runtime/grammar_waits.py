"""Runs the jobs' decoders. One whose grammar is slow to answer is put aside, and holds up no other."""

import time
from collections.abc import Collection

from killcord.decoding.decoder import Decoded
from killcord.grammar.processes import Answer, wait_for_any
from killcord.grammar.protocol import Asking
from killcord.runtime.job import Job, failure
from killcord.values.errors import KillcordError

Decodings = dict[Job, Decoded | KillcordError]


class GrammarWaits:
    def __init__(self) -> None:
        self.waiting: dict[Job, tuple[Asking[Decoded], Answer]] = {}

    def run(self, decoders: dict[Job, Asking[Decoded]], seconds: float) -> Decodings:
        """What those that get their answers in this time have made."""
        done: Decodings = {}
        for job, decoder in decoders.items():
            self._advance(job, decoder, None, done)
        return done | self.resume(decoders, seconds) if len(done) < len(decoders) else done

    def resume(self, jobs: Collection[Job], seconds: float) -> Decodings:
        done: Decodings = {}
        deadline = time.monotonic() + seconds
        while answers := {job: self.waiting[job][1] for job in jobs if job in self.waiting}:
            wait_for_any(answers.values(), max(0, deadline - time.monotonic()))
            for job, answer in answers.items():
                if answer.arrived:
                    self._advance(job, self.waiting.pop(job)[0], answer.value, done)
            if time.monotonic() >= deadline:
                break
        return done

    def drop(self, job: Job) -> None:
        self.waiting.pop(job, None)
        if job.request.lease:
            job.request.lease.leave(job.choice)

    def _advance(self, job: Job, decoder: Asking[Decoded], answer: object, done: Decodings) -> None:
        try:
            question = decoder.throw(answer) if isinstance(answer, Exception) else decoder.send(answer)
            assert job.request.lease
            self.waiting[job] = decoder, job.request.lease.ask(job.choice, question)
        except StopIteration as end:
            done[job] = end.value
        except Exception as error:
            done[job] = failure(error)
