"""What a storm found. A `StormReport` is also the shape of the JSON. Times count from the baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["baseline", "storm", "recovery"]


@dataclass(frozen=True, slots=True)
class Progress:
    """`share` is how much of the storm proper is done."""

    stage: Literal["warm-up", "settling"] | Phase
    share: float = 0.0
    hangups: int = 0
    failures: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A patient client's request that failed. `status` is None if no headers had come."""

    patient: int
    phase: Phase
    started_seconds: float
    failed_seconds: float
    cause: str
    message: str
    status: int | None
    headers: Mapping[str, str]
    text_parts: int


@dataclass(frozen=True, slots=True)
class Percentiles:
    count: int
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PhaseFigures:
    """How the patient clients fared."""

    start_seconds: float
    seconds: float
    replies: int
    tokens_per_second: float
    first_token_seconds: Percentiles | None
    gap_seconds: Percentiles | None


@dataclass(slots=True)
class Kind:
    """The leavers of one moment and way. `mistimed` are among the hang-ups, the rest are not."""

    moment: str
    way: str
    hangups: int = 0
    mistimed: int = 0
    answered: int = 0
    errors: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Point:
    """One span of the timeline. `load` is the most requests that the server said it had."""

    start_seconds: float
    seconds: float
    tokens_per_second: float
    hangups_per_second: float
    load: int | None


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    passed: bool
    finding: str


@dataclass(frozen=True, slots=True, kw_only=True)
class StormReport:
    """`before` and `after` are Killcord's own figures, and are empty for other servers."""

    url: str
    api: str
    model: str | None
    seed: int
    started_unix_time: float
    passed: bool = False
    checks: Sequence[Check] = ()
    hangups: int
    share_of_baseline: float
    recovery_seconds: float | None
    phases: Mapping[Phase, PhaseFigures]
    failures: Sequence[Failure]
    failures_by_cause: Mapping[str, int]
    kinds: Sequence[Kind]
    skipped: Mapping[str, str]
    before: Mapping[str, int]
    after: Mapping[str, int]
    leaked: Mapping[str, int]
    notes: Sequence[str]
    timeline: Sequence[Point]
