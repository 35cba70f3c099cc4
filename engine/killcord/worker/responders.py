"""What a job makes of the model's output, on the worker thread."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from killcord.backend.protocol import Logits
from killcord.events import FinishCause
from killcord.sampling.guide import Guide
from killcord.sampling.sampler import Sample, Sampler
from killcord.scheduling.sequence import Sequence
from killcord.worker.job import Update


@dataclass(frozen=True, slots=True)
class Continuer:
    """Samples the next token, and adds those that must follow it."""

    sampler: Sampler
    guide: Guide | None
    end_tokens: Collection[int]
    cause_when_full: FinishCause

    def __call__(self, logits: Logits, sequence: Sequence) -> Update:
        samples = [self.sampler.sample(logits, sequence.tokens, self.guide)]
        if self.guide and samples[0].token not in self.end_tokens:
            samples += map(Sample, self.guide.after(samples[0].token)[: sequence.room - 1])
        if samples[-1].token in self.end_tokens:
            return Update(samples, "end_of_turn", released=True)
        if len(samples) == sequence.room:
            return Update(samples, self.cause_when_full, released=True)
        return Update(samples)


def normalised(pooled: Logits, _: Sequence) -> Update:
    length = float(np.linalg.norm(pooled))
    if not 0 < length < np.inf:
        raise ArithmeticError(f"the embedding's length is {length}")
    return Update(vector=pooled / length, released=True)
