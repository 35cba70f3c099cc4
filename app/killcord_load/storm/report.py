"""What a storm found, and whether the server passed. A `StormReport` is also the shape of the JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from killcord_load.storm.plan import StormPlan

Phase = Literal["baseline", "storm", "recovery"]


@dataclass(frozen=True, slots=True)
class StormProgress:
    """`share` is how much of the storm proper is done."""

    stage: Literal["warm-up", "settling"] | Phase
    share: float = 0.0
    hangups: int = 0
    failures: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class PatientFailure:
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
class LeaverCounts:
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
    """Times count from the baseline. `before` and `after` are Killcord's own figures, or else empty."""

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
    failures: Sequence[PatientFailure]
    failures_by_cause: Mapping[str, int]
    kinds: Sequence[LeaverCounts]
    skipped: Mapping[str, str]
    before: Mapping[str, int]
    after: Mapping[str, int]
    leaked: Mapping[str, int]
    notes: Sequence[str]
    timeline: Sequence[Point]


def judge(report: StormReport, plan: StormPlan) -> StormReport:
    checks = [*_from_outside(report, plan), *_from_status(report)]
    return replace(report, checks=checks, passed=all(check.passed for check in checks))


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())


def _from_outside(report: StormReport, plan: StormPlan) -> Iterator[Check]:
    if report.kinds:  # there are none if every way was skipped
        wanted = f" of {plan.hangups:,}" if plan.hangups else ""
        yield Check("hang-ups", report.hangups >= (plan.hangups or 1), f"{report.hangups:,}{wanted} made")
    causes = f"{len(report.failures):,} failed ({listed(report.failures_by_cause)})"
    yield Check("patient requests", not report.failures, causes if report.failures else "none failed")
    least = f", at least {plan.min_share:.0%} wanted" if plan.min_share else ""
    share = report.share_of_baseline
    yield Check("throughput", share >= plan.min_share, f"{share:.0%} of the baseline{least}")
    if (seconds := report.recovery_seconds) is None:
        yield Check("recovery", False, f"none within {plan.timeout_seconds:g} s")
    else:
        limit = plan.max_recovery_seconds
        yield Check("recovery", seconds <= limit, f"{seconds:.2f} s, at most {limit:g} s wanted")


def _from_status(report: StormReport) -> Iterator[Check]:
    if report.after:
        yield Check("leaks", not report.leaked, listed(report.leaked) or "none")
    elif report.before:
        yield Check("leaks", False, "/status no longer answers")
    if (steps := report.after.get("most_steps_after_cancel")) is not None:
        # The figure covers the server's whole life, and what it was before is not this storm's doing.
        allowed = max(1, report.before.get("most_steps_after_cancel", 0))
        yield Check("steps after a hang-up", steps <= allowed, f"at most {steps}, counting the running one")
