"""What a job makes of the model's output, on the worker thread."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from killcord.backend.protocol import Rows
from killcord.decoding.guide import Guide
from killcord.decoding.sampler import Sample, Sampler
from killcord.grammar.lark import Unenforceable
from killcord.grammar.protocol import Asking
from killcord.runtime.job import Update
from killcord.values.events import FinishCause
from killcord.values.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Continuer:
    """Samples the next token, and more while a draft holds."""

    sampler: Sampler
    guide: Guide | None
    end_tokens: Collection[int]
    cause_when_full: FinishCause

    def __call__(self, rows: Rows, sequence: Sequence) -> Asking[Update]:
        """There is a row for the sequence as it is, and one more for each drafted token."""
        if self.guide:  # The next step may overwrite them before the grammar has answered.
            rows = Rows(rows.logits.copy())
        samples: list[Sample] = []
        while True:
            try:
                samples += (yield from self._draw(rows, len(samples), sequence))[
                    : sequence.room - len(samples)
                ]
            except Unenforceable:
                return Update([*samples, Sample(min(self.end_tokens))], "grammar_limit", released=True)
            if samples[-1].token in self.end_tokens:
                return Update(samples, "end_of_turn", released=True)
            if len(samples) == sequence.room:
                return Update(samples, self.cause_when_full, released=True)
            tokens = [sample.token for sample in samples]
            if len(tokens) >= len(rows.logits) or sequence.drafted_right(tokens) < len(tokens):
                return Update(samples)

    def _draw(self, rows: Rows, index: int, sequence: Sequence) -> Asking[list[Sample]]:
        if rows.tokens is not None:
            return [self.sampler.sample_shortlist(rows.logits[index], rows.tokens[index])]
        if self.guide:
            return (yield from self.guide.draw(rows.logits[index], sequence.with_draft(index)))
        return [self.sampler.sample(rows.logits[index], sequence.with_draft(index))]


def normalised(rows: Rows, _: Sequence) -> Asking[Update]:
    yield from ()
    (pooled,) = rows.logits
    length = float(np.linalg.norm(pooled))
    if not 0 < length < np.inf:
        raise ArithmeticError(f"the embedding's length is {length}")
    return Update(vector=pooled / length, released=True)
