"""Guesses how a sequence goes on from where its last tokens stood before, and learns the odds."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from killcord.values.sequence import Sequence, Tokens

_TOKEN_BYTES = 4
# The longer the match, the likelier that it goes on. These are the odds until a sequence shows its own.
_MATCHES = (3, 6, 12, 24)
_FIRST_ODDS = (0.3, 0.55, 0.8, 0.92)
_MEMORY = 0.15  # the weight of the latest guess


class Guess(NamedTuple):
    """The tokens from `start` on followed the same `matched` tokens that the sequence now ends with."""

    start: int
    matched: int

    def tokens(self, sequence: Sequence, count: int) -> Tokens:
        """Where the guess runs into itself, it repeats."""
        return np.resize(sequence.tokens[self.start : self.start + count], count)


def look_up(sequence: Sequence) -> Guess | None:
    """The latest place of the longest match."""
    tokens, end, best = sequence.token_bytes, sequence.length * _TOKEN_BYTES, None
    for matched in _MATCHES:
        size = matched * _TOKEN_BYTES
        at = tokens.rfind(tokens[end - size : end], 0, end - _TOKEN_BYTES) if size < end else -1
        if at < 0 or at % _TOKEN_BYTES:
            break
        best = Guess(at // _TOKEN_BYTES + matched, matched)
    return best


class Odds:
    """How often one sequence's guesses hold."""

    def __init__(self) -> None:
        self._odds = list(_FIRST_ODDS)

    def chances(self, guess: Guess, count: int) -> list[float]:
        """That the first, the first two, and so on of the guessed tokens are all right."""
        chances, chance = [], 1.0
        for matched in range(guess.matched, guess.matched + count):
            chance *= self._odds[bisect_right(_MATCHES, matched) - 1]
            chances.append(chance)
        return chances

    def learn(self, guess: Guess, outcomes: list[bool]) -> None:
        for matched, right in enumerate(outcomes, guess.matched):
            kind = bisect_right(_MATCHES, matched) - 1
            self._odds[kind] += _MEMORY * (right - self._odds[kind])
            if not right:
                return
