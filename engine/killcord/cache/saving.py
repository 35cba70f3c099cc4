"""When a parked entry is copied to the tiers: as it is evicted, or ahead of that, a little in each step."""

import math
from collections.abc import Iterable

from killcord.cache.blocks import BLOCK
from killcord.cache.checkpoints import Checkpoints
from killcord.cache.ledger import Ledger
from killcord.cache.tiers import Tiers
from killcord.cache.tree import Entry

_EVICTION_SHARES = 6  # times a step's usual copying, that an eviction may add while there are streams
_FEW_IDS = 2


class Saving:
    def __init__(self, tiers: Tiers, ledger: Ledger, checkpoints: Checkpoints | None) -> None:
        self._tiers = tiers
        self._ledger = ledger
        self._checkpoints = checkpoints

    def before_cut(self, entry: Entry, length: int, *, has_streams: bool) -> None:
        if entry.line:
            most = _EVICTION_SHARES * self._tiers.blocks_a_step if has_streams else math.inf
            self._save_states(entry, length, self._save_cells(entry, length, most))

    def ahead(self, parked: Iterable[Entry]) -> None:
        """All go to a disk. Else only those that may soon have to give up their id, and are too long to be
        copied then."""
        disk = self._tiers.store.disk
        if disk.is_behind if disk else len(self._ledger.free_ids) > _FEW_IDS:
            return
        blocks = self._tiers.blocks_a_step
        for entry in parked:
            if entry.saved_to is not None and (disk or entry.held > _EVICTION_SHARES * blocks * BLOCK):
                entry.saved_to = self._save_cells(entry, entry.saved_to, blocks)
                if entry.saved_to == entry.held:
                    self._save_states(entry, 0, entry.held)
                    entry.saved_to = None
                if self._ledger.operations:
                    return

    def _save_cells(self, entry: Entry, start: int, most: float) -> int:
        assert entry.line
        operations, reached = self._tiers.save_cells(entry.line, entry.sequence_id, start, entry.held, most)
        self._ledger.operations += operations
        return reached

    def _save_states(self, entry: Entry, start: int, end: int) -> None:
        if self._checkpoints and entry.line:
            checkpoints = [checkpoint for _, checkpoint in self._checkpoints.along(entry, end)]
            self._ledger.operations += self._tiers.save_states(entry.line, checkpoints, start)
