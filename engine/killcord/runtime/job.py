"""What trio hands to the worker, and what comes back."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from killcord.decoding.decoder import Decode, Decoded
from killcord.grammar.pool import Lease
from killcord.values.errors import GenerationFailed, KillcordError
from killcord.values.events import CacheReport
from killcord.values.sequence import Sequence


class Accepted(Protocol):
    """What the worker may use of a request."""

    index: int
    id: str
    created_at: float
    prompt_tokens: int
    lease: Lease | None  # on the process that answers what its decoders ask

    def begin(self, choice: int) -> tuple[Sequence, Decode]: ...


@dataclass(eq=False, slots=True)
class Submission:
    """The choices of one `async with` block. Only a set of slots' worth are `jobs` at a time, so that a large
    group does not fill the queue."""

    backlog: deque[tuple[Accepted, int]]
    on_update: Callable[["Delivery"], None]  # called on trio
    cancelled_at: float | None = None  # the cancel token, which the worker looks at between batches
    jobs: dict["Job", None] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Job:
    """One choice of a request, from the queue to its end."""

    submission: Submission
    request: Accepted
    choice: int
    sequence: Sequence
    decode: Decode
    steps_after_cancel: int = 0

    def delivery(self, update: "Update") -> "Delivery":
        return Delivery(self.submission, self.request.index, self.choice, update, time.monotonic())


class Admitted(NamedTuple):
    cached_tokens: int
    report: CacheReport


# News of one job. None says that it was cancelled, and is gone.
Update = Admitted | Decoded | KillcordError | None


class Delivery(NamedTuple):
    submission: Submission
    request: int  # its index
    choice: int
    update: Update
    made_at: float


def is_last(update: Update) -> bool:
    """By the last update, a job holds no slot and no place in the queue."""
    return bool(update.cause) if isinstance(update, Decoded) else not isinstance(update, Admitted)


def failure(error: Exception) -> KillcordError:
    if isinstance(error, KillcordError):
        return error
    failed = GenerationFailed(f"the model failed: {error}")
    failed.__cause__ = error
    return failed
