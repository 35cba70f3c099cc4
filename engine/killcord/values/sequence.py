"""One line of tokens that the engine is to compute and extend."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from killcord.drafting.lookup import Guess, Lookup
from killcord.values.events import CacheReport

Tokens = NDArray[np.int32]
_LOOSE_END = 4  # last tokens of a raw prompt, which may be tokenised differently once more text follows


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids, and the positions among them at which later prompts are likely to part from this one."""

    tokens: Tokens
    reply_start: int
    message_starts: tuple[int, ...] = ()
    last_user_start: int = 0
    hints: tuple[int, ...] = ()
    seams: tuple[int, ...] = ()  # the ends of what a template writes between messages, such as tools

    @classmethod
    def raw(cls, tokens: Tokens, hints: Iterable[int] = ()) -> "Prompt":
        last = len(tokens) - 1
        return cls(tokens, max(0, len(tokens) - _LOOSE_END), hints=tuple(min(hint, last) for hint in hints))

    def message_at(self, token: int) -> int | None:
        """None before the first message, and in the opening of the reply."""
        index = bisect_right(self.message_starts, token) - 1
        return index if index >= 0 and token < self.reply_start else None


class Sequence:
    """Has tokens wanted (`length`) and tokens `computed`; every step works on the difference."""

    def __init__(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        namespace: Hashable = "",
        repeatable: bool = False,
        seeded: bool = False,
        shortlist_suffices: bool = False,
    ) -> None:
        self.prompt = prompt
        self.namespace = namespace
        self.repeatable = repeatable
        # Drafts and fillers shape batches by the clock, and with them the rounding that a seed is to repeat.
        self.seeded = seeded
        self.shortlist_suffices = shortlist_suffices
        self.prompt_length = self.length = len(prompt.tokens)
        self._bytes = bytearray(4 * (self.length + max_new_tokens))  # which can be searched without a copy
        self._buffer = np.frombuffer(self._bytes, np.int32)
        self.lookup = Lookup()
        self._buffer[: self.length] = prompt.tokens
        self.computed = 0
        self._sampled_at = 0
        self.arrival = 0
        self.arrived_at = 0.0
        self.refused_after: int | None = None  # the youngest that ran when the pool first had no room for it
        self.expected_cached = 0  # while it waits: what the cache had when last asked
        self.cached = 0
        self.report: CacheReport | None = None  # set, with `cached`, when it first starts

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def streaming(self) -> bool:
        """Whether all that is pending came from its latest sampling."""
        return self.computed >= self._sampled_at > 0

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return len(self._buffer) - self.length

    def guess(self) -> Guess | None:
        return None if self.seeded or self.pending > 1 else self.lookup.guess(self._bytes, self.length)

    def draft(self, guess: Guess, count: int) -> None:
        """Write guessed tokens past the end. Where the guess runs into itself, it repeats."""
        self._buffer[self.length : self.length + count] = self._guessed(guess, count)

    def with_draft(self, count: int) -> Tokens:
        return self._buffer[: self.length + count]

    def drafted_right(self, tokens: list[int]) -> int:
        """How many of these, from the first on, the draft has too."""
        misses = np.flatnonzero(self._buffer[self.length : self.length + len(tokens)] != tokens)
        return int(misses[0]) if len(misses) else len(tokens)

    def append(self, tokens: list[int], guess: Guess | None = None) -> None:
        if guess:  # Even one that was not drafted shows how good guesses are.
            self.lookup.learn(guess, (self._guessed(guess, len(tokens)) == tokens).tolist())
        self._sampled_at, self.length = self.length, self.length + len(tokens)
        self._buffer[self._sampled_at : self.length] = tokens

    def _guessed(self, guess: Guess, count: int) -> Tokens:
        return np.resize(self._buffer[guess.start : min(guess.start + count, self.length)], count)
