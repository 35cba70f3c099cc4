"""Decides which guessed tokens are worth computing ahead.

Each is checked against what the sampler then draws, so the output's distribution is unchanged. What a
larger batch costs is far from linear, and depends on the weights' type, so it is measured as it goes.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from killcord.drafting.lookup import Guess
from killcord.values.sequence import Sequence

MOST_DRAFTING = 8  # more streams fill a batch by themselves, and even looking for guesses shows

_BATCHES = (2, 4, 8, 16, 32, 64)
_LONGEST = 31
_HOPELESS = 0.05
_LEAST_GAIN = 1.1
_FORGETTING = 0.001  # each step, so that a size that was once slow is tried again


class Drafter:
    def __init__(self) -> None:
        # A step's time with drafts over that without, by the bit lengths of the streams and of the batch.
        self._slowdowns: dict[tuple[int, int], float] = {}

    def choose(
        self, guesses: Mapping[Sequence, Guess], streams: int, most: int, slowest: float
    ) -> Counter[Sequence]:
        """How many tokens to draft for each, in a batch of up to `most` and a slowdown up to `slowest`."""
        candidates = [
            (chance, sequence)
            for sequence, guess in guesses.items()
            for chance in sequence.lookup.chances(guess, min(_LONGEST, sequence.room - 1))
            if chance > _HOPELESS
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        best_gain, best_count = _LEAST_GAIN, 0
        for count in {min(size, most, streams + len(candidates)) - streams for size in _BATCHES}:
            if count > 0 and (slowdown := self._slowdown(streams, count)) <= slowest:
                gain = _speed_up(candidates[:count], streams) / slowdown
                best_gain, best_count = max((best_gain, best_count), (gain, count))
        return Counter(sequence for _, sequence in candidates[:best_count])

    def learn(self, streams: int, drafted: int, slowdown: float) -> None:
        if not drafted:
            self._slowdowns = {
                key: 1 + (value - 1) * (1 - _FORGETTING) for key, value in self._slowdowns.items()
            }
            return
        known = self._slowdowns.get(key := _key(streams, drafted), slowdown)
        self._slowdowns[key] = known + 0.3 * (min(slowdown, 2 * known) - known)

    def _slowdown(self, streams: int, drafted: int) -> float:
        """A size that has not been timed is taken to be free, so that it is tried."""
        return max(1, self._slowdowns.get(_key(streams, drafted), 1))


def _speed_up(drafted: list[tuple[float, Sequence]], streams: int) -> float:
    """Of the mean time for a token, so that one stream's long draft cannot pay for slowing all the others."""
    expected = defaultdict[Sequence, float](lambda: 1)
    for chance, sequence in drafted:
        expected[sequence] += chance
    return streams / (streams - len(expected) + sum(1 / tokens for tokens in expected.values()))


def _key(streams: int, drafted: int) -> tuple[int, int]:
    return (streams - 1).bit_length(), (streams + drafted - 1).bit_length()
