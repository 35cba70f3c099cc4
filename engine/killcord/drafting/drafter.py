"""Decides which guessed tokens are worth computing ahead.

Each is checked against what the sampler then draws, so the output's distribution is unchanged. What a
larger batch costs is far from linear, and depends on the weights' type, so it is measured as it goes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from killcord.backend.protocol import CROWD
from killcord.drafting.ngrams import Guess, Odds, look_up
from killcord.values.sequence import Sequence

Guesses = Mapping[Sequence, Guess]

_BATCHES = (2, 4, 8, 16, 32, 64)
_LONGEST = 31
_HOPELESS = 0.05
_LEAST_GAIN = 1.1
_ALLOWED_SLOWDOWN = 4  # of a step, even beyond its target, since a slow model gains the most by drafts
_FORGETTING = 0.001  # each step, so that a size that was once slow is tried again


class Drafter:
    def __init__(self, max_batch: int) -> None:
        """With a `max_batch` of 0 it drafts nothing."""
        self._max_batch = max_batch
        self._odds = WeakKeyDictionary[Sequence, Odds]()
        # A step's time with drafts over that without, by the bit lengths of the streams and of the batch.
        self._slowdowns: dict[tuple[int, int], float] = {}

    def guess(self, streams: Collection[Sequence]) -> Guesses:
        """A crowd fills a batch by itself, and there even looking for guesses shows."""
        if len(streams) >= CROWD or not self._max_batch:
            return {}
        return {s: guess for s in streams if s.pending == 1 and not s.seeded and (guess := look_up(s))}

    def choose(self, guesses: Guesses, tokens: int, slack: float) -> Counter[Sequence]:
        """How many to draft for each, in a step of so many tokens that may take `slack` times as long."""
        candidates = [
            (chance, sequence)
            for sequence, guess in guesses.items()
            for chance in self._odds_of(sequence).chances(guess, min(_LONGEST, sequence.room - 1))
            if chance > _HOPELESS
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        best_gain, best_count = _LEAST_GAIN, 0
        for count in {min(size, self._max_batch, tokens + len(candidates)) - tokens for size in _BATCHES}:
            # A size that has not been timed is taken to be free, so that it is tried.
            slowdown = max(1, self._slowdowns.get(_key(tokens, count), 1))
            if count > 0 and slowdown <= max(slack, _ALLOWED_SLOWDOWN):
                gain = _speed_up(candidates[:count], tokens) / slowdown
                best_gain, best_count = max((best_gain, best_count), (gain, count))
        return Counter(sequence for _, sequence in candidates[:best_count])

    def learn_odds(self, sequence: Sequence, guess: Guess, sampled: list[int]) -> None:
        """Even a guess that was not drafted shows how good they are."""
        self._odds_of(sequence).learn(guess, (guess.tokens(sequence, len(sampled)) == sampled).tolist())

    def learn_cost(self, tokens: int, drafted: int, slowdown: float) -> None:
        if not drafted:
            self._slowdowns = {
                key: 1 + (value - 1) * (1 - _FORGETTING) for key, value in self._slowdowns.items()
            }
            return
        known = self._slowdowns.get(key := _key(tokens, drafted), slowdown)
        self._slowdowns[key] = known + 0.3 * (min(slowdown, 2 * known) - known)

    def _odds_of(self, sequence: Sequence) -> Odds:
        return self._odds.get(sequence) or self._odds.setdefault(sequence, Odds())


def _speed_up(drafted: list[tuple[float, Sequence]], streams: int) -> float:
    """Of the mean time for a token, so that one stream's long draft cannot pay for slowing all the others."""
    expected = defaultdict[Sequence, float](lambda: 1)
    for chance, sequence in drafted:
        expected[sequence] += chance
    return streams / (streams - len(expected) + sum(1 / tokens for tokens in expected.values()))


def _key(streams: int, drafted: int) -> tuple[int, int]:
    return (streams - 1).bit_length(), (streams + drafted - 1).bit_length()
