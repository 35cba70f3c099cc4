"""One step, as data."""

from dataclasses import dataclass
from typing import NamedTuple

from killcord.backend.protocol import Chunk
from killcord.scheduling.cost import Load
from killcord.scheduling.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    chunk: Chunk


@dataclass(frozen=True, slots=True)
class Plan:
    """Empty the sequence ids in `forget`, then compute `work` as one batch."""

    forget: list[int]
    work: list[Work]
    load: Load
    expected_seconds: float
