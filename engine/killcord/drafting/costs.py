"""What drafts cost, in steps without any.

That is far from linear in a batch's size, and depends on the weights' type and the machine.
"""

import math
from collections import defaultdict, deque
from statistics import median
from typing import NamedTuple

from killcord.backend.protocol import DraftTraits

_PLAIN_STEPS = 5  # whose median is what a step without drafts takes
_LEAST_PLAIN_STEPS = 2
_DEPTH_UNIT = 256  # tokens. Plain steps are timed apart for each doubling of this.
_HOPE = 0.8  # what has not been timed is taken to cost so much less, so that it is tried
_MOST_FADED = 0.5
_FORGETTING = 0.9998  # each step, so that what was once slow is tried again
_LEARNING_RATE = 0.6


class Streams(NamedTuple):
    number: int
    depth: int  # their mean length


class GuessedCosts:
    """Follows from the model and its device alone, and so is the same in every run."""

    def __init__(self, traits: DraftTraits) -> None:
        self._traits = traits

    def slowdown(self, streams: Streams, tokens: float) -> float:
        """Of a step with so many tokens in all."""
        return self._work(tokens, streams.depth) / self._work(streams.number, streams.depth)

    def proposing(self) -> float:
        """One token for each stream."""
        return self._traits.proposer_cost

    def _work(self, tokens: float, depth: int) -> float:
        return math.pow(tokens, self._traits.exponent) + tokens * depth * self._traits.cell_cost


class _Timing(NamedTuple):
    value: float
    step: int


class MeasuredCosts(GuessedCosts):
    """Each size has the power to which its guessed slowdown must be raised."""

    def __init__(self, traits: DraftTraits) -> None:
        super().__init__(traits)
        self._steps = 0
        self._plain = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=_PLAIN_STEPS))
        self._powers = defaultdict[int, dict[int, _Timing]](dict)  # by bit lengths of streams and of tokens
        self._proposing = _Timing(_HOPE * traits.proposer_cost, 0)

    def is_known(self, streams: Streams) -> bool:
        return len(self._plain_steps(streams)) >= _LEAST_PLAIN_STEPS

    def slowdown(self, streams: Streams, tokens: float) -> float:
        """A size that has not been timed is judged by the next smaller that has."""
        powers, guessed = self._powers[_bucket(streams.number)], super().slowdown(streams, tokens)
        if timing := powers.get(_bucket(tokens)):
            return math.pow(guessed, self._faded(timing))
        nearest = max((bucket for bucket in powers if bucket < _bucket(tokens)), default=None)
        if nearest is None:
            return math.pow(guessed, min([_HOPE, *map(self._faded, powers.values())]))
        known = super().slowdown(streams, 2**nearest)
        return math.pow(known, self._faded(powers[nearest])) * math.pow(guessed / known, _HOPE)

    def proposing(self) -> float:
        return self._faded(self._proposing)

    def learn_plain(self, streams: Streams, seconds: float) -> None:
        self._steps += 1
        self._plain_steps(streams).append(seconds / self._work(streams.number, streams.depth))

    def learn_drafted(self, streams: Streams, tokens: int, seconds: float) -> None:
        self._steps += 1
        if self.is_known(streams):
            # A step that takes much longer than as many plain ones was disturbed.
            slowdown = min(max(1, self._in_steps(streams, seconds)), 1.5 * tokens / streams.number)
            slowdown = _towards(self.slowdown(streams, tokens), slowdown)
            power = math.log(slowdown, super().slowdown(streams, tokens))
            self._powers[_bucket(streams.number)][_bucket(tokens)] = _Timing(power, self._steps)

    def learn_proposing(self, streams: Streams, seconds: float) -> None:
        if self.is_known(streams):
            cost = min(self._in_steps(streams, seconds), 4 * self.proposing())
            self._proposing = _Timing(_towards(self.proposing(), cost), self._steps)

    def _faded(self, timing: _Timing) -> float:
        return timing.value * max(_MOST_FADED, _FORGETTING ** (self._steps - timing.step))

    def _plain_steps(self, streams: Streams) -> deque[float]:
        return self._plain[streams.number, (streams.depth // _DEPTH_UNIT).bit_length()]

    def _in_steps(self, streams: Streams, seconds: float) -> float:
        plain = median(self._plain_steps(streams)) * self._work(streams.number, streams.depth)
        return seconds / max(plain, 1e-9)


def _bucket(count: float) -> int:
    return (round(count) - 1).bit_length()


def _towards(known: float, measured: float) -> float:
    return known + _LEARNING_RATE * (measured - known)
