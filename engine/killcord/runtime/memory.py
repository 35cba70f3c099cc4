"""Carries out the cache's operations on a backend."""

from collections.abc import Callable, Iterable

from killcord.backend.protocol import Backend
from killcord.cache.operations import Checkpoint, Clear, Cut, Forget, Fork, Operation, Save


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
