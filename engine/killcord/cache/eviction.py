"""The entries that no request is using, and their eviction."""

import heapq
from collections import deque
from collections.abc import Callable

from killcord.cache.checkpoints import Checkpoints, Placed
from killcord.cache.ledger import Ledger
from killcord.cache.tree import Entry, Tree

_REMEMBERED = 256  # evicted entries whose tokens stay in the tree, to explain a later miss
_SMALLEST_TRIM = 256  # so that a full pool is not trimmed in every step


class IdleEntries:
    def __init__(
        self,
        tree: Tree,
        ledger: Ledger,
        checkpoints: Checkpoints | None,
        before_cut: Callable[[Entry, int], None],
    ) -> None:
        self._before_cut = before_cut
        self.parked: dict[Entry, None] = {}
        self._evicted = deque[Entry]()
        self._tree = tree
        self._ledger = ledger
        self._checkpoints = checkpoints

    def park(self, entry: Entry, now: int) -> None:
        entry.state, entry.used_at = "parked", now
        self.parked[entry] = None
        if self._checkpoints:
            self._refork(entry, entry.held)  # sheds the window or state that it ran with
        for other, shared in self._tree.overlaps(entry).items():
            if other.state == "parked" and other.held <= min(shared, entry.held):
                self.discard(other)

    def discard(self, entry: Entry) -> None:
        if entry.state == "evicted":
            self._evicted.remove(entry)
        else:
            self._release(entry)
        self._tree.remove(entry)

    def make_room(self, cells: int, now: int) -> None:
        """Evict until `cells` cells and one id are free. The id is what a fork needs."""

        def lacking() -> int:
            return cells - (self._ledger.cells - self._ledger.used)

        if lacking() <= 0 and self._ledger.free_ids:
            return
        heap = [(self._worth(entry, now), index, entry) for index, entry in enumerate(self.parked)]
        heapq.heapify(heap)
        while lacking() > 0 or not self._ledger.free_ids:
            worth, index, entry = heapq.heappop(heap)
            # An entry gains in worth when the last other that shared its prefix goes.
            if self._worth(entry, now) <= worth:
                trim = max(lacking(), _SMALLEST_TRIM)
                partly = self._ledger.free_ids and trim < self._ledger.exclusive(entry.sequence_id)
                self._shorten(entry, entry.held - trim if partly else 0)
            if entry.state == "parked":
                heapq.heappush(heap, (self._worth(entry, now), index, entry))

    def evict_checkpoints(self, placed: list[Placed]) -> None:
        """Also frees the cells that only these checkpoints made useful."""
        assert self._checkpoints
        self._checkpoints.evict(placed)
        positions = {checkpoint.position for _, checkpoint in placed}
        for entry in {entry: None for node, _ in placed for entry in node.entries if entry.held in positions}:
            if entry.state == "parked":
                self._shorten(entry, entry.held)

    def _worth(self, entry: Entry, now: int) -> float:
        """What it alone saves, against its age. The square root lets a stale giant go in the end."""
        return float(self._ledger.exclusive(entry.sequence_id) ** 0.5 / (1 + now - entry.used_at))

    def _shorten(self, entry: Entry, length: int) -> None:
        if self._checkpoints and length:
            checkpoint = self._checkpoints.latest(entry, length)
            length = checkpoint.position if checkpoint else 0
        if length == entry.held:
            return
        self._before_cut(entry, length)
        if length:
            self._refork(entry, length)
            return
        self._release(entry)
        self._evicted.append(entry)
        if len(self._evicted) > _REMEMBERED:
            self._tree.remove(self._evicted.popleft())

    def _refork(self, entry: Entry, length: int) -> None:
        """Move a prefix to another id: unlike cutting a tail off, that works on every kind of memory."""
        former, entry.sequence_id = entry.sequence_id, self._ledger.open(entry.sequence_id, length)
        self._ledger.close(former)
        self._hold(entry, length)

    def _release(self, entry: Entry) -> None:
        self._ledger.close(entry.sequence_id)
        self.parked.pop(entry, None)
        entry.state, entry.line = "evicted", None
        self._hold(entry, 0)

    def _hold(self, entry: Entry, length: int) -> None:
        entry.held = length
        if self._checkpoints:
            self._checkpoints.evict(self._checkpoints.without_cells(entry))
