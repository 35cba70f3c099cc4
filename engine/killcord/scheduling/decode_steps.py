"""Two ways to make a step of streams quicker: fillers on the CPU, and shortlists on a GPU."""

from collections.abc import Collection

from killcord.backend.protocol import CROWD, MOST_FILLERS
from killcord.scheduling import tuning
from killcord.scheduling.cost import Trials
from killcord.values.sequence import Sequence


class Padding:
    """llama.cpp's CPU kernels for quantized weights take four tokens at a time, and go through the weights
    again for those left over. So 15 streams can take half as long again as 16. Which sizes gain by idle
    tokens depends on the weights' type and the machine, so each is timed both ways."""

    def __init__(self) -> None:
        self._trials = Trials()
        self._last = (0, False, 0.0)  # the last step's streams, whether it had fillers, and its seconds

    def fillers_for(self, streams: int) -> int:
        trials = self._trials
        pads = self._last[:2] == (streams, False) if trials.is_due(streams) else trials.ratios[streams] < 1
        return -streams % (MOST_FILLERS + 1) if pads and streams > 1 else 0

    def learn(self, streams: int, padded: bool, seconds: float) -> None:
        """After every step. `streams` is 0 for one that could not have had fillers."""
        if padded and self._last[:2] == (streams, False):
            self._trials.add(streams, self._last[2], seconds)
        self._trials.count_step()
        self._last = (streams, padded, seconds)


class Shortlisting:
    """In a crowd it pays to have the device send only each row's largest logits. Fewer streams may draft,
    which needs whole rows."""

    def __init__(self, possible: bool) -> None:
        self._possible = possible
        self._on = False
        self._steps_in_vain = 0

    def wanted_for(self, sampled: Collection[Sequence]) -> bool:
        """To be asked once for each step, with the sequences that it is to give a token."""
        # A seeded sequence's drafts must not depend on whether a crowd has just left.
        needs_rows = any(not s.shortlist_suffices or (s.seeded and len(sampled) < CROWD) for s in sampled)
        if needs_rows or not self._possible:
            self._on, self._steps_in_vain = False, 0
        elif self._on == (len(sampled) >= CROWD):
            self._steps_in_vain = 0
        else:
            self._steps_in_vain += 1
            if self._steps_in_vain == tuning.SHORTLIST_PATIENCE:
                self._on, self._steps_in_vain = not self._on, 0
        return self._on
