"""A report as tables of plain strings, for the terminal and the page alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from killcord_load.client.errors import quoted
from killcord_load.storm.report import LeaverCounts, Percentiles, StormReport, listed
from killcord_load.storm.watch import HELD
from killcord_load.terminal import Table, number, plain_text

PERCENTILES = ("p50", "p90", "p99", "max")

_FAILURES_SHOWN = 20
_MEBIBYTE = 2**20
_SERVER_FIGURES = (
    ("cancelled", "requests cancelled", 1),
    ("failed", "requests failed", 1),
    ("prompt_tokens", "prompt tokens computed", 1),
    ("generated_tokens", "tokens generated", 1),
    ("abandoned_tokens", "tokens computed after a hang-up", 1),
    *((name, name, 1) for name in HELD),
    ("resident_bytes", "resident memory, MiB", _MEBIBYTE),
)


def caption(report: StormReport) -> str:
    model = f", model {quoted(str(report.model))}" if report.model else ""
    return f"{report.url} ({report.api} API{model}), seed {report.seed}"


def verdict(report: StormReport) -> str:
    failed = ", ".join(check.name for check in report.checks if not check.passed)
    return f"Failed: {failed}" if failed else "Passed"


def notes(report: StormReport) -> Iterator[str]:
    for way, reason in report.skipped.items():
        yield f"Skipped {way}: {reason}."
    yield from report.notes
    if len(report.failures) > _FAILURES_SHOWN:
        yield f"These are the first {_FAILURES_SHOWN} of {len(report.failures):,} failures. The JSON has all."


def checks_table(report: StormReport) -> Table:
    rows = [(check.name, "ok" if check.passed else "FAILED", check.finding) for check in report.checks]
    return Table(("Check", "Result", "Finding"), rows)


def figure_tables(report: StormReport) -> list[Table]:
    tables = [
        _patients(report),
        _leavers(report, "Leavers by moment", lambda kind: kind.moment),
        _leavers(report, "Leavers by way", lambda kind: kind.way),
        _server(report),
        _failures(report),
    ]
    return [table for table in tables if table.rows]


def render_text(report: StormReport) -> str:
    tables = [*figure_tables(report), checks_table(report)]
    return plain_text([caption(report), *tables, *notes(report), verdict(report)])


def milliseconds(seconds: float) -> str:
    return number(round(seconds * 1000, 2))


def _patients(report: StormReport) -> Table:
    phases, failed = report.phases.values(), Counter(failure.phase for failure in report.failures)
    rows = [
        ("seconds", *(number(phase.seconds) for phase in phases)),
        ("replies", *(number(phase.replies) for phase in phases)),
        ("failures", *(number(failed[name]) for name in report.phases)),
        ("tokens/s", *(number(phase.tokens_per_second) for phase in phases)),
        *_waits("first token", [phase.first_token_seconds for phase in phases]),
        *_waits("gap", [phase.gap_seconds for phase in phases]),
    ]
    return Table(("Patient clients", *report.phases), rows, range(1, 4))


def _waits(name: str, phases: Sequence[Percentiles | None]) -> Iterator[tuple[str, ...]]:
    for at in PERCENTILES:
        yield f"{name} {at}, ms", *(milliseconds(getattr(waits, at)) if waits else "-" for waits in phases)


def _leavers(report: StormReport, title: str, group_of: Callable[[LeaverCounts], str]) -> Table:
    counts, errors = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for kind in report.kinds:
        counts[group_of(kind)].update(hangups=kind.hangups, mistimed=kind.mistimed, answered=kind.answered)
        errors[group_of(kind)].update(kind.errors)
    rows = [(name, *map(number, counts[name].values()), listed(errors[name]) or "-") for name in counts]
    return Table((title, "hung up", "of them mistimed", "answered first", "errors"), rows, range(1, 4))


def _server(report: StormReport) -> Table:
    rows = []
    for name, title, unit in _SERVER_FIGURES:
        if name in report.before and name in report.after:
            before, after = report.before[name] / unit, report.after[name] / unit
            rows.append(
                (title, number(before), number(after), "+" * (after > before) + number(after - before))
            )
    return Table(("Server", "before", "after", "change"), rows, range(1, 4))


def _failures(report: StormReport) -> Table:
    rows = [
        (f"{failure.failed_seconds:.2f}", failure.phase, failure.cause, failure.message)
        for failure in report.failures[:_FAILURES_SHOWN]
    ]
    return Table(("Failed at, s", "phase", "cause", "message"), rows, range(1))
