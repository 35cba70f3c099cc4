"""Decides when a step asks the device for shortlists in place of whole rows of logits.

They pay in a crowd. A change either way has llama.cpp plan its memory anew, so it waits until the load
has held.
"""

from collections.abc import Collection

from killcord.backend.protocol import SMALLEST_CROWD
from killcord.values.sequence import Sequence

PATIENCE = 16  # steps


class Shortlisting:
    def __init__(self, possible: bool) -> None:
        self._possible = possible
        self._on = False
        self._steps_in_vain = 0

    def wanted_for(self, sampled: Collection[Sequence]) -> bool:
        """To be asked once for each step, with the sequences that it is to give a token."""
        if not (self._possible and all(sequence.shortlist_suffices for sequence in sampled)):
            self._on, self._steps_in_vain = False, 0
        elif self._on == (len(sampled) >= SMALLEST_CROWD):  # Fewer may draft, which needs whole rows.
            self._steps_in_vain = 0
        else:
            self._steps_in_vain += 1
            if self._steps_in_vain == PATIENCE:
                self._on, self._steps_in_vain = not self._on, 0
        return self._on
