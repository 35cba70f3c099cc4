"""What the cache asks of the backend's memory, as data. The worker carries them out in order."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Checkpoint:
    """What a model cannot roll back, as it was after `position` tokens."""

    position: int
    owner: int  # the latest request that wanted it, in order of arrival
    used_at: int
    landmark: bool  # a branch point or a caller's hint
    state: bytes | None = None  # None until its `Save` has run
    evicted: bool = False


class Save(NamedTuple):
    sequence_id: int
    checkpoint: Checkpoint


class Fork(NamedTuple):
    source: int
    target: int
    length: int
    checkpoint: Checkpoint | None


class Forget(NamedTuple):
    sequence_id: int


class Cut(NamedTuple):
    sequence_id: int
    length: int


class Clear(NamedTuple):
    pass


Operation = Save | Fork | Forget | Cut | Clear
