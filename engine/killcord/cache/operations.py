"""What the cache asks of the backend's memory, as data. The worker carries them out in order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from killcord.backend.protocol import Backend
from killcord.cache.blocks import Block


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


class Rewind(NamedTuple):
    sequence_id: int
    length: int
    mark: int


class Clear(NamedTuple):
    pass


class Export(NamedTuple):
    sequence_id: int
    block: Block


class Keep(NamedTuple):
    """A checkpoint's state becomes a block."""

    checkpoint: Checkpoint
    block: Block


class Import(NamedTuple):
    """Of cells that reach to `stored_end`, those up to `end` are appended."""

    sequence_id: int
    data: bytes
    end: int
    stored_end: int


class Restore(Import):
    """The same for a state."""


Operation = Save | Fork | Forget | Cut | Rewind | Clear | Export | Keep | Import


def carry_out(
    operations: Iterable[Operation], backend: Backend, on_saved: Callable[[Checkpoint | Block, bytes], None]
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
            case Rewind(sequence_id, length, mark):
                backend.rewind(sequence_id, length, mark)
            case Clear():
                backend.clear()
            case Export(sequence_id, block) if block.is_state:
                on_saved(block, backend.save(sequence_id))
            case Export(sequence_id, block):
                on_saved(block, backend.export_cells(sequence_id, block.start, block.end))
            case Keep(checkpoint, block):
                assert checkpoint.state
                on_saved(block, checkpoint.state)
            case Restore(sequence_id, state):
                backend.restore(sequence_id, state)
            case Import(sequence_id, cells, end):
                backend.import_cells(sequence_id, cells, end)
