"""Holds one choice to its grammar: all along, or from where a call begins until it is over."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from killcord.backend.protocol import Logits
from killcord.decoding.assembly import Assembler
from killcord.decoding.sampler import Sample, Sampler
from killcord.grammar.constraints import RELAXATIONS
from killcord.grammar.lark import Unenforceable
from killcord.grammar.protocol import Asking, Begin, Force, Refused, Take, Taken
from killcord.grammar.vocabulary import Vocabulary
from killcord.prompting.prompts import Prepared
from killcord.values.sequence import Tokens

_UNLISTED = 20  # how far below a shortlist's logits the others are taken to be
_MOST_BARRED = 16  # tokens in one step


class Guide:
    def __init__(
        self,
        choice: int,
        sampler: Sampler,
        vocabulary: Vocabulary,
        assembler: Assembler,
        prepared: Prepared,
        *,
        skips: bool,
    ) -> None:
        """With `skips`, what the grammar leaves no choice about is not sampled."""
        self._choice = choice
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._assembler = assembler
        self._skips = skips
        self._bars_calls = prepared.constraint is None
        self._holds_all = bool(prepared.constraint and not prepared.constraint.waits_for_a_call)
        self._held_call: int | None = None  # how many calls came before it
        self._begun = False
        self._certain = b""  # the text that must follow the last draw

    @property
    def holds(self) -> bool:
        """Whether the grammar has a say in the next token."""
        return self._holds_all or self._held_call == self._assembler.finished_calls

    def draw(self, logits: Logits, shortlist: Tokens | None, context: Tokens) -> Asking[list[Sample]]:
        sampler, assembler = self._sampler, self._assembler
        if shortlist is None:
            logprobs = sampler.adjust(logits, context)
            token = sampler.choose(logits)
        else:
            logprobs, token = None, sampler.sample_shortlist(logits, shortlist).token
        if self.holds:
            return (yield from self._held(token, self._whole(logits, shortlist), logprobs, context))
        if self._bars_calls:
            if assembler.is_led_to_a_call_by(token):
                token = self._other_than_a_call(token, logits := self._whole(logits, shortlist))
        elif begun := assembler.call_begun_by(token):
            logits = self._whole(logits, shortlist)
            fits = yield from self._begin(begun.with_token)
            if not fits and (yield from self._begin(begun.before_token)):
                return (yield from self._held(token, logits, logprobs, context))
        return [sampler.settle(token, logits, logprobs) if shortlist is None else Sample(token)]

    def _whole(self, logits: Logits, shortlist: Tokens | None) -> Logits:
        if shortlist is None:
            return logits
        whole = np.full(
            self._vocabulary.tokenizer.size, logits[np.isfinite(logits)].min() - _UNLISTED, np.float32
        )
        whole[shortlist] = logits
        return whole

    def _other_than_a_call(self, token: int, logits: Logits) -> int:
        for _ in range(_MOST_BARRED):
            logits[token] = -np.inf
            if not self._assembler.is_led_to_a_call_by(token := self._sampler.choose(logits)):
                break
        return token

    def _begin(self, text: bytes) -> Asking[bool]:
        """The grammar may only now be compiled. Each time that fails, the next question gets a looser one."""
        for _ in RELAXATIONS:
            with suppress(Unenforceable):
                fits: bool = yield Begin(self._choice, text)
                self._begun, self._held_call = True, self._assembler.finished_calls if fits else None
                return fits
        raise Unenforceable("no grammar compiles")

    def _held(
        self, token: int, logits: Logits, logprobs: Logits | None, context: Tokens
    ) -> Asking[list[Sample]]:
        taken = yield self._take(token)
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
        if not self.holds:
            self._certain = b""
            return list(map(Sample, wanted))
        tokens, self._certain = wanted or self._vocabulary.spell(self._certain), b""
        if not tokens:
            return []
        taken = yield Force(self._choice, tokens, not wanted)
        return self._ended(list(map(Sample, tokens[: taken.tokens])), taken)

    @property
    def _end_token(self) -> int:
        return self._vocabulary.pieces.end_tokens[0]

    def _take(self, token: int) -> Take:
        is_first, self._begun = not self._begun, True
        return Take(self._choice, token, is_first, self._skips)

    def _ended(self, samples: list[Sample], taken: Taken) -> list[Sample]:
        return [*samples, Sample(self._end_token)] if taken.complete else samples
