"""What trio hands to the worker, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from killcord.errors import KillcordError
from killcord.events import FinishCause
from killcord.sampling.sampler import Sample, Sampler
from killcord.scheduling.sequence import Sequence


class CancelToken:
    """Set on the trio side, polled by the worker between batches. A set token stays set."""

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    @property
    def is_set(self) -> bool:
        return self._is_set


class Update(NamedTuple):
    """News of one job. Its last update is `released`: by then it holds no slot and no place in the queue."""

    sample: Sample | None = None
    cause: FinishCause | None = None
    error: KillcordError | None = None
    released: bool = False


@dataclass(eq=False, slots=True)
class Job:
    request_id: str
    choice: int
    sequence: Sequence
    sampler: Sampler
    cause_when_full: FinishCause
    on_update: Callable[["Job", Update], None]  # called on the trio thread; must not raise
    created_at: float
    admitted_at: float | None = None
    token: CancelToken = field(default_factory=CancelToken)
