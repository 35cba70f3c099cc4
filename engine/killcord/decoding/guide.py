"""Holds one choice to its grammar."""

from collections.abc import Sequence

import numpy as np

from killcord.backend.protocol import Logits
from killcord.decoding.sampler import Sample, Sampler
from killcord.grammar.lark import Unenforceable
from killcord.grammar.protocol import Asking, Force, Refused, Take, Taken
from killcord.grammar.vocabulary import Vocabulary
from killcord.values.sequence import Tokens


class Guide:
    def __init__(self, choice: int, sampler: Sampler, vocabulary: Vocabulary, *, skips: bool) -> None:
        """With `skips`, what the grammar leaves no choice about is not sampled."""
        self._choice = choice
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._end_token = vocabulary.pieces.end_tokens[0]
        self._skips = skips
        self._begun = False
        self._certain = b""  # the text that must follow the last draw

    def draw(self, logits: Logits, context: Tokens) -> Asking[list[Sample]]:
        logprobs = self._sampler.adjust(logits, context)
        taken = yield self._take(token := self._sampler.choose(logits))
        if isinstance(taken, Refused):
            # The usual tokens for certain text, where the model might pick odd ones of those that fit.
            self._certain = taken.certain
            if samples := (yield from self.force(())):
                return samples
            bits = np.unpackbits(np.frombuffer(taken.allowed, np.uint8), count=len(logits), bitorder="little")
            allowed = (bits == 1) & (logits > -np.inf)
            if not allowed.any():  # The grammar outranks `ignore_eos`.
                if not bits[self._end_token]:
                    raise Unenforceable("the model has no token for what must follow")
                return [Sample(self._end_token)]
            # A model that ends a value, to add a key that it may not, would otherwise go on with the value.
            alike = self._vocabulary.ending_alike(token, context[-1])
            logits[~(allowed & alike if alike is not None and (allowed & alike).any() else allowed)] = -np.inf
            taken = yield self._take(token := self._sampler.choose(logits))
        assert isinstance(taken, Taken)
        self._certain = taken.certain
        return self._ended([self._sampler.settle(token, logits, logprobs)], taken)

    def force(self, wanted: Sequence[int]) -> Asking[list[Sample]]:
        """As many of the wanted tokens as fit. With none wanted, those that are certain to come."""
        tokens, self._certain = wanted or self._vocabulary.spell(self._certain), b""
        if not tokens:
            return []
        taken = yield Force(self._choice, tokens, not wanted)
        return self._ended(list(map(Sample, tokens[: taken.tokens])), taken)

    def _take(self, token: int) -> Take:
        is_first, self._begun = not self._begun, True
        return Take(self._choice, token, is_first, self._skips)

    def _ended(self, samples: list[Sample], taken: Taken) -> list[Sample]:
        return [*samples, Sample(self._end_token)] if taken.complete else samples
