"""How the slow parts of opening an engine tell where they are."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total` bytes of one activity, such as "Downloading model.safetensors"."""

    activity: str
    done: int
    total: int | None


# Slow work calls this often, from its own thread. It raises to stop the work.
Report = Callable[[Progress], None]
