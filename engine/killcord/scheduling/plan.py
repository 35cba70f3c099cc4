"""One step, as data."""

from dataclasses import dataclass
from typing import NamedTuple

from killcord.backend.protocol import Chunk
from killcord.cache.operations import Operation
from killcord.drafting.lookup import Guess
from killcord.scheduling.cost import Load
from killcord.values.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    chunk: Chunk

    @property
    def drafted(self) -> int:
        return max(0, self.chunk.outputs - 1)


@dataclass(frozen=True, slots=True)
class Plan:
    """Carry out `operations` on the memory, then compute `work` as one batch."""

    operations: list[Operation]
    work: list[Work]
    load: Load  # without the drafts
    expected_seconds: float
    guesses: dict[Sequence, Guess]
    is_long: bool  # one prompt has the batch to itself, for longer than the target
    shortlists: bool
    fillers: list[Chunk] | None  # None if it could have had none. Their outputs come last, and go unread.

    @property
    def chunks(self) -> list[Chunk]:
        return [*(chunk for _, chunk in self.work), *(self.fillers or ())]
