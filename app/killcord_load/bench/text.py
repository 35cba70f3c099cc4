"""A report as text. The chart and the progress lines spell figures in the same way."""

from collections.abc import Iterator

from killcord_load.bench.results import RATIO_CAP, BenchReport, Cell, Headline, Mean, Miss, Trial
from killcord_load.bench.workloads import WORKLOADS, counted
from killcord_load.terminal import Table, number, plain_text

HEADLINE_FIGURE = f"mean, capped at {RATIO_CAP:g}x"

_SAME_TOKENIZER = 0.02


def render_table(report: BenchReport) -> str:
    numeric = range(2, 2 + len(report.labels))
    tables = [
        Table(("Workload", heading, *report.labels), rows, numeric)
        for heading, rows in (("Figure (spread)", [*_figures(report)]), ("Detail", [*_details(report)]))
        if rows
    ]
    return plain_text([caption(report), *tables, *_notes(report)])


def _figures(report: BenchReport) -> Iterator[tuple[str, ...]]:
    for name, row in report.workloads.items():
        cells = [cell_text(cell, with_ratio=label != report.baseline) for label, cell in row.cells.items()]
        yield name, f"{row.figure}, {row.unit}", *cells
    if means := {label: mean for label, mean in report.geometric_means.items() if label != report.baseline}:
        cells = [mean_ratio(means[label], report) if label in means else "" for label in report.labels]
        yield "geometric mean", "", *cells
    for group, headlines in report.headlines.items():
        if texts := {label: headline_text(it) for label, it in headlines.items() if label != report.baseline}:
            yield group, HEADLINE_FIGURE, *(texts.get(label, "") for label in report.labels)


def cell_text(cell: Cell, with_ratio: bool) -> str:
    if cell.miss:
        return cell.miss.kind
    parts = [number(cell.median or 0)]
    if cell.spread is not None:
        parts.append(f"({cell.spread:.0%})")
    if with_ratio and cell.ratio:
        parts.append(times(cell.ratio))
    return " ".join(parts)


def _details(report: BenchReport) -> Iterator[tuple[str, ...]]:
    for name, row in report.workloads.items():
        details = [cell.details for cell in row.cells.values()]
        for key in dict.fromkeys(key for known in sorted(details, key=len, reverse=True) for key in known):
            values = [number(known[key]) if key in known else "-" for known in details]
            yield name, key.replace("_", " "), *values


def _notes(report: BenchReport) -> Iterator[str]:
    for name, row in report.workloads.items():
        for label, cell in row.cells.items():
            if cell.miss:
                yield f"{name} on {label}: {cell.miss.kind}: {cell.miss.reason}"
            elif len(cell.samples) < report.repeats:
                yield f"{name} on {label}: only {len(cell.samples)} of {report.repeats} runs"
    if len(report.labels) > 1:
        yield from rerun_notes(report)
    for server in report.servers:
        if not server.streams_usage:
            yield f"{server.url} has no usage in its streams, so its counted replies were not streamed."
        first = next(other for other in report.servers if other.variant == server.variant)
        if abs(server.characters_per_token / first.characters_per_token - 1) > _SAME_TOKENIZER:
            yield f"{server.url} counts tokens differently from {first.url}. Is it the same model?"


def rerun_notes(report: BenchReport) -> Iterator[str]:
    for name in report.workloads:
        if original := WORKLOADS[name].rerun_of:
            yield f"{name} is {original} with other flags, so it is in no mean."


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def mean_ratio(mean: Mean, report: BenchReport) -> str:
    return _ratio_over(mean.ratio, mean.workloads, len(counted(report.workloads)))


def headline_text(headline: Headline) -> str:
    mean = _ratio_over(headline.ratio, headline.workloads, headline.group_size)
    return f"{mean}, worst {headline.worst} {times(headline.worst_ratio)}"


def _ratio_over(ratio: float, workloads: int, out_of: int) -> str:
    return times(ratio) + ("" if workloads == out_of else f" ({workloads} of {out_of})")


def caption(report: BenchReport) -> str:
    runs = "one run" if report.repeats == 1 else f"medians of {report.repeats} runs"
    ratios = f"; ratios to {report.baseline}, higher is better" if len(report.labels) > 1 else ""
    return f"Seed {report.seed}, {runs}{ratios}"


def trial_line(trial: Trial, repeats: int) -> str:
    if isinstance(outcome := trial.outcome, Miss):
        result = f"{outcome.kind}: {outcome.reason}"
    else:
        result = f"{number(outcome.figure)} {WORKLOADS[trial.workload].unit}"
    return f"[{trial.repeat + 1}/{repeats}] {trial.workload} on {trial.label}: {result}"
