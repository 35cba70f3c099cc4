"""Which sequence holds which of the backend's ids, and so how many of its cells."""

from killcord.scheduling.sequence import Sequence


class Ledger:
    def __init__(self, cells: int, ids: int) -> None:
        self.cells = cells
        self._free_ids = list(reversed(range(ids)))
        self._ids: dict[Sequence, int] = {}
        self._to_forget: list[int] = []

    @property
    def used(self) -> int:
        return sum(sequence.computed for sequence in self._ids)

    def id_of(self, sequence: Sequence) -> int:
        return self._ids[sequence]

    def attach(self, sequence: Sequence) -> None:
        self._ids[sequence] = self._free_ids.pop()

    def detach(self, sequence: Sequence) -> None:
        sequence_id = self._ids.pop(sequence)
        self._free_ids.append(sequence_id)
        self._to_forget.append(sequence_id)
        sequence.computed = 0

    def take_forgotten(self) -> list[int]:
        forgotten, self._to_forget = self._to_forget, []
        return forgotten
