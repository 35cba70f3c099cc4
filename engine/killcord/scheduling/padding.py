"""Decides whether a batch of streams is filled up with idle tokens.

llama.cpp's CPU kernels for quantized weights take four tokens at a time, and go through the weights
again for those left over. So 15 streams can take half as long again as 16. Which sizes gain depends on
the weights' type and the machine, so each size is timed both ways, in steps that follow each other.
"""

from collections import defaultdict, deque
from statistics import median

from killcord.backend.protocol import MOST_FILLERS

_GROUP = MOST_FILLERS + 1
_FIRST_TRIALS = 3
_KEPT_TRIALS = 5
_STEPS_BETWEEN_TRIALS = 128
_WORTH_IT = 0.97


class _Size:
    def __init__(self) -> None:
        self.ratios = deque[float](maxlen=_KEPT_TRIALS)  # of the time with fillers to that without
        self.pays = False
        self.steps_to_trial = 0


class Padder:
    def __init__(self) -> None:
        self._sizes = defaultdict[int, _Size](_Size)
        self._before = (0, False, 0.0)  # the last step's streams, whether it had fillers, and its seconds

    def fillers_for(self, streams: int) -> int:
        if streams < 2:
            return 0
        size = self._sizes[streams]
        trial = size.steps_to_trial <= 0 and self._before[:2] == (streams, size.pays)
        return -streams % _GROUP if size.pays != trial else 0

    def learn(self, streams: int, padded: bool, seconds: float) -> None:
        """After every step. `streams` is 0 for one that could not have had fillers."""
        size, seconds = self._sizes[streams], max(seconds, 1e-6)
        size.steps_to_trial -= 1
        if self._before[:2] == (streams, not padded) and padded != size.pays:
            size.ratios.append(seconds / self._before[2] if padded else self._before[2] / seconds)
            size.pays = median(size.ratios) < _WORTH_IT
            size.steps_to_trial = _STEPS_BETWEEN_TRIALS if len(size.ratios) >= _FIRST_TRIALS else 2
        self._before = (streams, padded, seconds)
