"""Keeps the compute threads within the cores that other programs, and our own other threads, leave free.

They wait for each other hundreds of times in a step, so one that has to share its core holds up all.
"""

import math
from collections.abc import Callable

import psutil

_WINDOW_SECONDS = 0.25  # the system counts CPU time in ticks of 10 ms
_PAUSE_SECONDS = 0.2
_FORGETTING_SECONDS = 5.0
_WINDOWS_TO_RETRY = 20  # a neighbour of low priority takes only the cores that we have left to it


def busy_seconds() -> float:
    """Work of low priority counts: the system may give it a core, and have our threads share another."""
    spent = psutil.cpu_times()
    return float(spent.user + spent.system + getattr(spent, "nice", 0))


class ThreadGovernor:
    def __init__(self, most: int, cpus: int, busy: Callable[[], float] = busy_seconds) -> None:
        self._most = self._threads = most
        self._cpus = cpus
        self._busy = busy
        self.worker_seconds = 0.0  # the CPU time of the thread that steps, when the last step ended
        self._own_seconds = 0.0
        self._window_start = self._others_before = 0.0
        self._windows = 0
        self._step_end = -math.inf

    def threads_for_step(self, now: float) -> int:
        pause = now - self._step_end
        if pause > _PAUSE_SECONDS or now - self._window_start >= _WINDOW_SECONDS:
            others = self._busy() - self._own_seconds
            self._windows += 1
            if pause > _FORGETTING_SECONDS or self._windows > _WINDOWS_TO_RETRY:
                self._threads, self._windows = self._most, 0
            elif pause <= _PAUSE_SECONDS:  # What others did in a pause says little of what they leave us.
                free = self._cpus - (others - self._others_before) / (now - self._window_start)
                self._threads = min(self._most, max(1, round(free)))
            self._window_start, self._others_before = now, others
        return self._threads

    def step_ended(self, now: float, own_seconds: float = 0) -> None:
        """`own_seconds` is the CPU time of the compute threads since the step before."""
        self._own_seconds += own_seconds
        self._step_end = now
