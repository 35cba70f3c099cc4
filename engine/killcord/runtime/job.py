"""What trio hands to the worker, and what comes back."""

import time
from collections import abc, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from killcord.backend.protocol import Logits, Rows
from killcord.decoding.sampler import Sample
from killcord.grammar.pool import Lease
from killcord.grammar.protocol import Asking
from killcord.values.errors import KillcordError
from killcord.values.events import FinishCause
from killcord.values.sequence import Sequence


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


@dataclass(slots=True)
class Seating:
    """A time in a slot, whose number is only for display."""

    slot: int
    started_at: float
    ended_at: float | None = None


@dataclass(eq=False, slots=True)
class Job:
    request_id: str
    choice: int
    sequence: Sequence
    respond: abc.Callable[[Rows, Sequence], Asking[Update]]  # called on the worker thread
    on_update: "OnUpdate"
    created_at: float
    lease: Lease | None = None  # on the process that answers what `respond` asks
    worth_caching: bool = True
    may_stop_itself: bool = False  # by a stop string, which only the trio side can see
    token: CancelToken = field(default_factory=CancelToken)
    admitted_at: float | None = None
    seatings: deque[Seating] = field(default_factory=lambda: deque(maxlen=8))  # a pause ends one
    steps_after_cancel: int = 0


# Called on the trio thread, with the time at which the update was made. It must not raise.
OnUpdate = abc.Callable[[Job, Update, float], None]
