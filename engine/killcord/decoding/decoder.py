"""What one choice makes of a step's output. Whether its reply has ended is decided here, in that step."""

from collections import abc
from typing import NamedTuple

import numpy as np

from killcord.backend.protocol import Logits, Rows
from killcord.decoding.assembly import Assembler
from killcord.decoding.guide import Guide
from killcord.decoding.sampler import Sample, Sampler
from killcord.grammar.lark import Unenforceable
from killcord.grammar.protocol import Asking
from killcord.prompting.prompts import ReasoningLimit
from killcord.values.events import Event, FinishCause
from killcord.values.sequence import Sequence


class Decoded(NamedTuple):
    tokens: list[int]
    events: list[Event]
    cause: str | None = None  # why the choice is finished
    vector: Logits | None = None


Decode = abc.Callable[[Rows], Asking[Decoded]]


class Decoder:
    def __init__(
        self,
        sequence: Sequence,
        sampler: Sampler,
        guide: Guide | None,
        assembler: Assembler,
        reasoning_limit: ReasoningLimit | None,
        end_tokens: abc.Collection[int],
        cause_when_full: FinishCause,
    ) -> None:
        self._sequence = sequence
        self._sampler = sampler
        self._guide = guide
        self._assembler = assembler
        self._reasoning_limit = reasoning_limit
        self._end_tokens = end_tokens
        self._cause_when_full = cause_when_full
        self._reasoned = 0  # tokens
        self._is_closing = False

    def decode(self, rows: Rows) -> Asking[Decoded]:
        """There is a row for the sequence as it is, and one more for each drafted token."""
        assembler, sequence = self._assembler, self._sequence
        if self._guide:  # The next step may overwrite them before the grammar has answered.
            rows = Rows(rows.logits.copy(), rows.tokens)
        tokens: list[int] = []
        while True:
            try:
                yield from self._draw(rows, len(tokens))
            except Unenforceable:
                assembler.feed(Sample(min(self._end_tokens)), "grammar_limit")
            tokens = assembler.tokens[sequence.generated :]
            if (
                assembler.cause
                or len(tokens) >= len(rows.logits)
                or sequence.drafted_right(tokens) < len(tokens)
            ):
                return Decoded(tokens, assembler.take_events(), assembler.cause)

    def _draw(self, rows: Rows, index: int) -> Asking[None]:
        """A token, and any that must follow it."""
        logits, context = rows.logits[index], self._sequence.with_draft(index)
        if self._guide:
            shortlist = None if rows.tokens is None else rows.tokens[index]
            self._take((yield from self._guide.draw(logits, shortlist, context)))
            self._sequence.shortlist_suffices &= not self._guide.holds
            if not self._assembler.cause:
                self._take((yield from self._guide.force(self._closing())))
        elif rows.tokens is not None:
            self._take([self._sampler.sample_shortlist(logits, rows.tokens[index])])
        else:
            self._take([self._sampler.sample(logits, context)])
            self._take(map(Sample, self._closing()))

    def _take(self, samples: abc.Iterable[Sample]) -> None:
        assembler = self._assembler
        for sample in samples:
            if not assembler.cause:
                is_full = len(assembler.tokens) + 1 == self._sequence.max_new_tokens
                last = self._cause_when_full if is_full else None
                assembler.feed(sample, "end_of_turn" if sample.token in self._end_tokens else last)
                self._reasoned += assembler.is_reasoning
                self._is_closing &= assembler.is_reasoning

    def _closing(self) -> abc.Sequence[int]:
        """The tokens that end reasoning which has used up its budget."""
        limit, assembler = self._reasoning_limit, self._assembler
        if not limit or not assembler.is_reasoning or self._is_closing or self._reasoned < limit.budget:
            return ()
        # Half a marker may be the model's own ending, or a call that a grammar already holds it to.
        self._is_closing = not assembler.is_halfway
        return limit.closing if self._is_closing else ()


def decode_embedding(rows: Rows) -> Asking[Decoded]:
    yield from ()
    (pooled,) = rows.logits
    length = float(np.linalg.norm(pooled))
    if not 0 < length < np.inf:
        raise ArithmeticError(f"the embedding's length is {length}")
    return Decoded([], [], "embedded", pooled / length)
