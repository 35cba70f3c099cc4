"""When the phases began, and what happened in each quarter of a second."""

import math
import time
from collections import defaultdict

import trio

from killcord_load.storm.report import Phase, Point

_TICK_SECONDS = 0.25
_MOST_POINTS = 120


class Timeline:
    """It takes trio's times, and gives seconds since its start."""

    def __init__(self) -> None:
        self.started_unix_time = time.time()
        self.starts: dict[Phase, float] = {
            "baseline": trio.current_time(),
            "storm": math.inf,
            "recovery": math.inf,
        }
        self.end = 0.0
        self._tokens = defaultdict[int, float](float)
        self._hangups = defaultdict[int, int](int)
        self._loads = defaultdict[int, int](int)

    def begin(self, phase: Phase) -> None:
        self.starts[phase] = trio.current_time()

    def phase_at(self, moment: float) -> Phase:
        if moment < self.starts["storm"]:
            return "baseline"
        return "storm" if moment < self.starts["recovery"] else "recovery"

    def phase_of_wait(self, start: float, end: float) -> Phase:
        """A wait belongs to the storm if any of it fell in there."""
        phase = self.phase_at(start)
        return phase if phase == self.phase_at(end) else "storm"

    def seconds_at(self, moment: float) -> float:
        return moment - self.starts["baseline"]

    def add_tokens(self, moment: float, tokens: float) -> None:
        self._tokens[self._tick(moment)] += tokens

    def add_hangup(self) -> None:
        self._hangups[self._tick(trio.current_time())] += 1

    def add_load(self, requests: int) -> None:
        tick = self._tick(trio.current_time())
        self._loads[tick] = max(self._loads[tick], requests)

    def points(self) -> list[Point]:
        count = self._tick(self.end) + 1
        width = math.ceil(count / _MOST_POINTS)
        seconds = width * _TICK_SECONDS
        return [
            Point(
                ticks.start * _TICK_SECONDS,
                seconds,
                sum(self._tokens.get(tick, 0) for tick in ticks) / seconds,
                sum(self._hangups.get(tick, 0) for tick in ticks) / seconds,
                max((self._loads[tick] for tick in ticks if tick in self._loads), default=None),
            )
            for ticks in (range(first, first + width) for first in range(0, count, width))
        ]

    def _tick(self, moment: float) -> int:
        return int(self.seconds_at(moment) / _TICK_SECONDS)
