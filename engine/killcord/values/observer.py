"""Ways to hear of requests, downloads and loads as they go."""

from collections.abc import Callable
from dataclasses import dataclass

from killcord.values.status import Outcome


class Observer:
    """Subclass it, and pass one to `open_engine`. It is called on the trio thread.

    A method that raises is logged, and not called again.
    """

    def first_token(self, seconds: float) -> None:
        """Since the request arrived."""

    def gap(self, seconds: float) -> None:
        """Between two steps that gave one choice tokens."""

    def freed(self, seconds: float) -> None:
        """From a choice's cancellation until it held no slot and no place in the queue."""

    def ended(self, outcome: Outcome, cause: str) -> None:
        """Once for each request that was accepted."""


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total` bytes of one activity, such as "Downloading model.safetensors"."""

    activity: str
    done: int
    total: int | None


# Slow work calls this often, from its own thread. It raises to stop the work.
Report = Callable[[Progress], None]
