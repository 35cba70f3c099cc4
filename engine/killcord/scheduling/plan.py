"""One step, as data."""

from dataclasses import dataclass
from typing import NamedTuple

from killcord.backend.protocol import Chunk
from killcord.cache.operations import Operation
from killcord.scheduling.cost import Load
from killcord.scheduling.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    chunk: Chunk


@dataclass(frozen=True, slots=True)
class Plan:
    """Carry out `operations` on the memory, then compute `work` as one batch."""

    operations: list[Operation]
    work: list[Work]
    load: Load
    expected_seconds: float
