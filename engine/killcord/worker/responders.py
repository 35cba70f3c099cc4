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
    """Samples the next token, and more while a draft holds."""

    sampler: Sampler
    guide: Guide | None
    end_tokens: Collection[int]
    cause_when_full: FinishCause

    def __call__(self, rows: Rows, sequence: Sequence) -> Update:
        """There is a row for the sequence as it is, and one more for each drafted token."""
        samples: list[Sample] = []
        while True:
            samples += self._draw(rows, len(samples), sequence)[: sequence.room - len(samples)]
            if samples[-1].token in self.end_tokens:
                return Update(samples, "end_of_turn", released=True)
            if len(samples) == sequence.room:
                return Update(samples, self.cause_when_full, released=True)
            tokens = [sample.token for sample in samples]
            if len(tokens) >= len(rows.logits) or sequence.drafted_right(tokens) < len(tokens):
                return Update(samples)

    def _draw(self, rows: Rows, index: int, sequence: Sequence) -> list[Sample]:
        """A token, and any that are certain to follow it."""
        if rows.tokens is not None:
            return [self.sampler.sample_shortlist(rows.logits[index], rows.tokens[index])]
        sample = self.sampler.sample(rows.logits[index], sequence.with_draft(index), self.guide)
        if self.guide and sample.token not in self.end_tokens:
            return [sample, *map(Sample, self.guide.after(sample.token))]
        return [sample]


def normalised(rows: Rows, _: Sequence) -> Update:
    (pooled,) = rows.logits
    length = float(np.linalg.norm(pooled))
    if not 0 < length < np.inf:
        raise ArithmeticError(f"the embedding's length is {length}")
    return Update(vector=pooled / length, released=True)
