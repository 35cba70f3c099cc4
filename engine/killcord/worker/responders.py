"""What a job makes of the model's output, on the worker thread."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from killcord.backend.protocol import Rows
from killcord.events import FinishCause
from killcord.sampling.guide import Guide
from killcord.sampling.sampler import Sample, Sampler
from killcord.scheduling.sequence import Sequence
from killcord.worker.job import Update


@dataclass(frozen=True, slots=True)
class Continuer:
    """Samples the next token, and more while a draft holds. A guided sequence has no drafts."""

    sampler: Sampler
    guide: Guide | None
    end_tokens: Collection[int]
    cause_when_full: FinishCause

    def __call__(self, rows: Rows, sequence: Sequence) -> Update:
        """There is a row for the sequence as it is, and one more for each drafted token."""
        samples: list[Sample] = []
        for drafted, row in enumerate(rows.logits):
            context = sequence.with_draft(drafted)
            if samples and (samples[-1].token != context[-1] or samples[-1].token in self.end_tokens):
                break
            if rows.tokens is None:
                samples.append(self.sampler.sample(row, context, self.guide))
            else:
                samples.append(self.sampler.sample_shortlist(row, rows.tokens[drafted]))
        if self.guide and samples[0].token not in self.end_tokens:
            samples += map(Sample, self.guide.after(samples[0].token)[: sequence.room - 1])
        if samples[-1].token in self.end_tokens:
            return Update(samples, "end_of_turn", released=True)
        if len(samples) == sequence.room:
            return Update(samples, self.cause_when_full, released=True)
        return Update(samples)


def normalised(rows: Rows, _: Sequence) -> Update:
    (pooled,) = rows.logits
    length = float(np.linalg.norm(pooled))
    if not 0 < length < np.inf:
        raise ArithmeticError(f"the embedding's length is {length}")
    return Update(vector=pooled / length, released=True)
