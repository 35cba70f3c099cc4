"""What the cache asks of the backend's memory, as data. The worker carries them out in order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from killcord.backend.protocol import Backend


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


def carry_out(
    operations: Iterable[Operation], backend: Backend, on_saved: Callable[[Checkpoint, bytes], None]
) -> None:
    for operation in operations:
        match operation:
            case Save(sequence_id, checkpoint):
                on_saved(checkpoint, backend.save(sequence_id))
            case Fork(source, target, length, restored):
                backend.fork(source, target, length, restored.state if restored else None)
            case Forget(sequence_id):
                backend.forget(sequence_id)
            case Cut(sequence_id, length):
                backend.cut(sequence_id, length)
            case Clear():
                backend.clear()
