"""The backend's sequence ids and cells, and which ids share which cells.

Equal tokens are not always the same cells: two sequences may each have computed them. So this follows
where cells came from, and knows nothing of tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from killcord.cache.operations import Checkpoint, Forget, Fork, Operation


@dataclass(eq=False, slots=True)
class _Run:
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
        self._runs: dict[int, list[_Run]] = {}  # in order of position; the last is the id's own

    def open(self, source: int | None = None, length: int = 0, checkpoint: Checkpoint | None = None) -> int:
        """A new id that shares the first `length` cells of `source`."""
        sequence_id = self.free_ids.pop()
        runs = []
        if source is not None:
            self.operations.append(Fork(source, sequence_id, length, checkpoint))
            runs = [run for run in self._runs[source] if run.start < min(length, run.ends[source])]
            for run in runs:
                run.ends[sequence_id] = min(length, run.ends[source])
        self._runs[sequence_id] = [*runs, _Run(length, length, {sequence_id: length})]
        return sequence_id

    def grow(self, sequence_id: int, count: int) -> None:
        run = self._runs[sequence_id][-1]
        run.end = run.ends[sequence_id] = run.end + count
        self.used += count

    def close(self, sequence_id: int) -> None:
        for run in self._runs.pop(sequence_id):
            if run.ends.pop(sequence_id) == run.end:
                end = max(run.ends.values(), default=run.start)
                self.used -= run.end - end
                run.end = end
        self.operations.append(Forget(sequence_id))
        self.free_ids.append(sequence_id)

    def exclusive(self, sequence_id: int) -> int:
        """The cells that closing this id would free. They are its last ones."""
        count = 0
        for run in reversed(self._runs[sequence_id]):
            others = max((end for other, end in run.ends.items() if other != sequence_id), default=run.start)
            count += max(0, run.ends[sequence_id] - others)
            if others > run.start:
                break
        return count

    def union(self, prefixes: Mapping[int, int]) -> int:
        """The cells that would stay in use if only these prefixes of these ids were kept."""
        ends: dict[_Run, int] = {}
        for sequence_id, length in prefixes.items():
            for run in self._runs[sequence_id]:
                ends[run] = max(ends.get(run, run.start), min(length, run.ends[sequence_id]))
        return sum(end - run.start for run, end in ends.items())
