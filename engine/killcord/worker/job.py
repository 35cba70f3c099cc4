"""What trio hands to the worker, and what comes back."""

import time
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from killcord.backend.protocol import Logits, Rows
from killcord.errors import KillcordError
from killcord.events import FinishCause
from killcord.sampling.sampler import Sample
from killcord.scheduling.sequence import Sequence


class CancelToken:
    """Set on the trio side, polled by the worker between batches. A set token stays set."""

    def __init__(self) -> None:
        self.set_at: float | None = None

    def set(self) -> None:
        self.set_at = self.set_at or time.monotonic()

    @property
    def is_set(self) -> bool:
        return self.set_at is not None


class Update(NamedTuple):
    """News of one job. Its last update is `released`: by then it holds no slot and no place in the queue."""

    samples: abc.Sequence[Sample] = ()
    cause: FinishCause | None = None  # why the last sample is the last
    vector: Logits | None = None
    error: KillcordError | None = None
    released: bool = False


@dataclass(eq=False, slots=True)
class Job:
    request_id: str
    choice: int
    sequence: Sequence
    respond: abc.Callable[[Rows, Sequence], Update]  # called on the worker thread
    on_update: "OnUpdate"
    created_at: float
    worth_caching: bool = True
    may_stop_itself: bool = False  # by a stop string, which only the trio side can see
    token: CancelToken = field(default_factory=CancelToken)
    admitted_at: float | None = None
    slot: int | None = None  # a number for display; a paused job may come back to another
    steps_after_cancel: int = 0


# Called on the trio thread, with the time at which the update was made. It must not raise.
OnUpdate = abc.Callable[[Job, Update, float], None]
