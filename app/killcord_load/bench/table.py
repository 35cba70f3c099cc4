"""A report as text."""

from collections.abc import Iterator

import rich.box
import rich.table

from killcord_load.bench import wording
from killcord_load.bench.results import Cell, Report
from killcord_load.terminal import number, plain_text

_SAME_TOKENIZER = 0.02


def render_table(report: Report) -> str:
    """The tables are Markdown, so that they can be pasted."""
    tables = [table for table in (_figures(report), _details(report)) if table.row_count]
    return plain_text([wording.caption(report), *tables, *_notes(report)])


def _table(report: Report, subject: str) -> rich.table.Table:
    columns = [rich.table.Column(label, justify="right") for label in report.labels]
    return rich.table.Table("Workload", subject, *columns, box=rich.box.MARKDOWN)


def _figures(report: Report) -> rich.table.Table:
    table = _table(report, "Figure (spread)")
    for name, row in report.workloads.items():
        cells = [_cell(cell, with_ratio=label != report.baseline) for label, cell in row.cells.items()]
        table.add_row(name, f"{row.figure}, {row.unit}", *cells)
    if means := {label: mean for label, mean in report.geometric_means.items() if label != report.baseline}:
        cells = [
            wording.mean_ratio(means[label], report) if label in means else "" for label in report.labels
        ]
        table.add_row("geometric mean", "", *cells)
    return table


def _cell(cell: Cell, with_ratio: bool) -> str:
    if cell.miss:
        return cell.miss.kind
    parts = [number(cell.median or 0)]
    if cell.spread is not None:
        parts.append(f"({cell.spread:.0%})")
    if with_ratio and cell.ratio:
        parts.append(wording.times(cell.ratio))
    return " ".join(parts)


def _details(report: Report) -> rich.table.Table:
    table = _table(report, "Detail")
    for name, row in report.workloads.items():
        details = [cell.details for cell in row.cells.values()]
        for key in dict.fromkeys(key for known in sorted(details, key=len, reverse=True) for key in known):
            values = [number(known[key]) if key in known else "-" for known in details]
            table.add_row(name, key.replace("_", " "), *values)
    return table


def _notes(report: Report) -> Iterator[str]:
    for name, row in report.workloads.items():
        for label, cell in row.cells.items():
            if cell.miss:
                yield f"{name} on {label}: {cell.miss.kind}: {cell.miss.reason}"
            elif len(cell.samples) < report.repeats:
                yield f"{name} on {label}: only {len(cell.samples)} of {report.repeats} runs"
    for server in report.servers:
        if not server.streams_usage:
            yield f"{server.url} has no usage in its streams, so its counted replies were not streamed."
        first = next(other for other in report.servers if other.hybrid == server.hybrid)
        if abs(server.characters_per_token / first.characters_per_token - 1) > _SAME_TOKENIZER:
            yield f"{server.url} counts tokens differently from {first.url}. Is it the same model?"
