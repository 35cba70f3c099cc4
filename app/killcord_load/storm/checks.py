"""Whether a server passed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from killcord_load.storm.plan import StormPlan
from killcord_load.storm.report import Check, StormReport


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
