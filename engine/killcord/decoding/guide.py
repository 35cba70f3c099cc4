"""Holds one choice to its grammar and its reasoning budget."""

from collections.abc import Callable, Sequence

import numpy as np

from killcord.backend.protocol import Logits
from killcord.decoding.sampler import Sample, Sampler
from killcord.grammar.lark import Unenforceable
from killcord.grammar.protocol import Asking, Force, Refused, Take, Taken
from killcord.grammar.vocabulary import Vocabulary
from killcord.values.sequence import Tokens

Watch = Callable[[int], Sequence[int]]  # takes each token, and answers with those that must follow


class Guide:
    def __init__(
        self, choice: int, sampler: Sampler, vocabulary: Vocabulary | None, watch: Watch | None, skips: bool
    ) -> None:
        """There is a grammar if there is a `vocabulary`. With `skips`, what it forces is not sampled."""
        self._choice = choice
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._watch = watch or (lambda _: ())
        self._skips = skips
        self._begun = False

    def draw(self, logits: Logits, context: Tokens) -> Asking[list[Sample]]:
        """A token, and any that are certain to follow it."""
        if (vocabulary := self._vocabulary) is None:
            sample = self._sampler.sample(logits, context)
            return [sample, *self._followers(self._watch(sample.token))]

        end_tokens = vocabulary.pieces.end_tokens
        logprobs = self._sampler.adjust(logits, context)
        taken = yield self._take(token := self._sampler.choose(logits))
        if isinstance(taken, Refused):
            # The usual tokens for certain text, where the model might pick odd ones of those that fit.
            if samples := (yield from self._force(vocabulary, vocabulary.spell(taken.certain), True)):
                return samples
            bits = np.unpackbits(np.frombuffer(taken.allowed, np.uint8), count=len(logits), bitorder="little")
            allowed = (bits == 1) & (logits > -np.inf)
            if not allowed.any():  # The grammar outranks `ignore_eos`.
                if not bits[end_tokens[0]]:
                    raise Unenforceable("the model has no token for what must follow")
                return [Sample(end_tokens[0])]
            # A model that ends a value, to add a key that it may not, would otherwise go on with the value.
            if (alike := vocabulary.ending_alike(token, context[-1])) is not None and (allowed & alike).any():
                allowed &= alike
            logits[~allowed] = -np.inf
            taken = yield self._take(token := self._sampler.choose(logits))
        assert isinstance(taken, Taken)
        sample = self._sampler.settle(token, logits, logprobs)
        if token in end_tokens:
            return [sample]
        closing = self._watch(token)
        if taken.complete:
            return [sample, Sample(end_tokens[0])]
        return [
            sample,
            *(yield from self._force(vocabulary, closing or vocabulary.spell(taken.certain), not closing)),
        ]

    def _force(self, vocabulary: Vocabulary, tokens: Sequence[int], if_certain: bool) -> Asking[list[Sample]]:
        if not tokens:
            return []
        taken = yield Force(self._choice, tokens, if_certain)
        samples = self._followers(tokens[: taken.tokens])
        return [*samples, Sample(vocabulary.pieces.end_tokens[0])] if taken.complete else samples

    def _take(self, token: int) -> Take:
        is_first, self._begun = not self._begun, True
        return Take(self._choice, token, is_first, self._skips)

    def _followers(self, tokens: Sequence[int]) -> list[Sample]:
        for token in tokens:
            self._watch(token)
        return list(map(Sample, tokens))
