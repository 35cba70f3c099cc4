"""What one run is to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from killcord_load.client.address import Address


@dataclass(frozen=True, slots=True)
class Target:
    """One column of the results. `hybrid` is the same server program with a hybrid model loaded."""

    label: str
    address: Address
    hybrid: Address | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pace:
    """The spans of time in a run. A range is drawn from by seed, so as not to beat with a server's polls."""

    limit_seconds: float = 600.0  # for one measurement, and for one wait for quiet
    poll_seconds: float = 0.25
    storm_seconds: float = 15.0
    decode_seconds: tuple[float, float] = (1.5, 2.5)  # from the first token to the hang-up
    prefill_seconds: tuple[float, float] = (0.3, 0.6)  # from the requests to the hang-up


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    targets: Sequence[Target]
    baseline: str
    workloads: Sequence[str]
    seed: int
    repeats: int
    pace: Pace = Pace()
