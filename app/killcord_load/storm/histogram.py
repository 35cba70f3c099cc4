"""Percentiles of any number of durations, in bounded memory."""

import math
from collections import Counter

from killcord_load.storm.report import Percentiles

_STEP = math.log(1.01)
_SHORTEST_SECONDS = 1e-6


class Histogram:
    """A percentile is at most 1% too high."""

    def __init__(self) -> None:
        self._counts = Counter[int]()
        self._longest = 0.0

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SHORTEST_SECONDS)) / _STEP)] += 1
        self._longest = max(self._longest, seconds)

    def percentiles(self) -> Percentiles | None:
        if not self._counts:
            return None
        return Percentiles(self._counts.total(), self._at(0.5), self._at(0.9), self._at(0.99), self._longest)

    def _at(self, share: float) -> float:
        remaining = math.ceil(share * self._counts.total())
        for bucket in sorted(self._counts):
            remaining -= self._counts[bucket]
            if remaining <= 0:
                break
        return min(self._longest, math.exp(bucket * _STEP))
