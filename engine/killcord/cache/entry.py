"""What the cache knows of one sequence, from its arrival until some time after its eviction."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(eq=False, slots=True)
class Entry:
    arrival: int
    reply_start: int  # where its prompt stops being what a follow-up would repeat
    state: Literal["waiting", "running", "parked", "evicted"] = "waiting"
    sequence_id: int = -1  # while it is running or parked
    held: int = 0  # tokens whose cells it has
    reached: int = 0  # the most that it ever had, which tells an evicted prefix from a new one
    used_at: int = 0
    stops: dict[int, bool] = field(default_factory=dict)  # checkpoints to make, and which are landmarks
