"""The backend's sequence ids and cells, and which ids share which cells.

Equal tokens are not always the same cells: two sequences may each have computed them. So this follows
where cells came from, and knows nothing of tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from killcord.cache.operations import Checkpoint, Forget, Fork, Operation


@dataclass(eq=False, slots=True)
class _Extent:
    """Cells that one sequence computed. Each id that shares them holds them from `start` to its own end."""

    start: int
    end: int
    ends: dict[int, int] = field(default_factory=dict)


class Ledger:
    def __init__(self, cells: int, ids: int) -> None:
        self.cells = cells
        self.used = 0
        self.free_ids = list(reversed(range(ids)))
        self.operations: list[Operation] = []
        self._extents: dict[int, list[_Extent]] = {}  # in order of position; the last is the id's own

    def open(self, source: int | None = None, length: int = 0, checkpoint: Checkpoint | None = None) -> int:
        """A new id that shares the first `length` cells of `source`."""
        sequence_id = self.free_ids.pop()
        extents = []
        if source is not None:
            self.operations.append(Fork(source, sequence_id, length, checkpoint))
            extents = [
                extent for extent in self._extents[source] if extent.start < min(length, extent.ends[source])
            ]
            for extent in extents:
                extent.ends[sequence_id] = min(length, extent.ends[source])
        self._extents[sequence_id] = [*extents, _Extent(length, length, {sequence_id: length})]
        return sequence_id

    def grow(self, sequence_id: int, count: int) -> None:
        extent = self._extents[sequence_id][-1]
        extent.end = extent.ends[sequence_id] = extent.end + count
        self.used += count

    def close(self, sequence_id: int) -> None:
        for extent in self._extents.pop(sequence_id):
            if extent.ends.pop(sequence_id) == extent.end:
                end = max(extent.ends.values(), default=extent.start)
                self.used -= extent.end - end
                extent.end = end
        self.operations.append(Forget(sequence_id))
        self.free_ids.append(sequence_id)

    def exclusive(self, sequence_id: int) -> int:
        """The cells that closing this id would free. They are its last ones."""
        count = 0
        for extent in reversed(self._extents[sequence_id]):
            own, others = extent.ends[sequence_id], extent.start
            for other, end in extent.ends.items():
                if other != sequence_id and end > others:
                    if end >= own:  # Hundreds may share a template's opening, and each of them is asked.
                        return count
                    others = end
            count += own - others
            if others > extent.start:
                break
        return count

    def union(self, prefixes: Mapping[int, int]) -> int:
        """The cells that would stay in use if only these prefixes of these ids were kept."""
        ends: dict[_Extent, int] = {}
        for sequence_id, length in prefixes.items():
            for extent in self._extents[sequence_id]:
                ends[extent] = max(ends.get(extent, extent.start), min(length, extent.ends[sequence_id]))
        return sum(end - extent.start for extent, end in ends.items())
