"""A report as one SVG that needs nothing else: a group of bars for each workload, longer for better."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape

from killcord_load.bench.results import BenchReport, Row, merit
from killcord_load.bench.text import HEADLINE_FIGURE, caption, headline_text, mean_ratio, times
from killcord_load.terminal import number

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")
_INK, _FAINT_INK = "#1a1a1a", "#666666"
_MARGIN = 16
_TITLE_WIDTH = 170
_BAR_WIDTH = 380
_TEXT_WIDTH = 250
_CHARACTER_WIDTH = 7
_LINE = 18
_BAR_HEIGHT = 14
_GROUP_GAP = 14
_KEY = "A longer bar is better, so a time is drawn as its inverse. A line spans the runs."


@dataclass(frozen=True, slots=True)
class _Bar:
    text: str
    merit: float = 0.0
    runs: tuple[float, ...] = ()


def render_chart(report: BenchReport) -> str:
    groups = [(name, row.figure, _bars(row, report)) for name, row in report.workloads.items()]
    if len(report.labels) > 1:
        means = {
            label: _Bar(mean_ratio(it, report), it.ratio) for label, it in report.geometric_means.items()
        }
        groups.append(("geometric mean", "of the ratios", _mean_bars(report, means)))
        for group, headlines in report.headlines.items():
            means = {label: _Bar(headline_text(it), it.ratio) for label, it in headlines.items()}
            means[report.baseline] = _Bar(times(1), 1)  # It has no worst row.
            groups.append((group, HEADLINE_FIGURE, _mean_bars(report, means)))
    heading = caption(report)
    left = _MARGIN + _TITLE_WIDTH + _CHARACTER_WIDTH * max(map(len, report.labels))
    shapes = [
        _text(_MARGIN, _MARGIN, heading, bold=True),
        _text(_MARGIN, _MARGIN + _LINE, _KEY, _FAINT_INK),
    ]
    top = _MARGIN + 2 * _LINE + _GROUP_GAP
    for title, subtitle, bars in groups:
        shapes += [_text(_MARGIN, top, title, bold=True), _text(_MARGIN, top + _LINE, subtitle, _FAINT_INK)]
        shapes += _group(bars, left, top)
        top += max(2, len(bars)) * _LINE + _GROUP_GAP
    width = max(left + _BAR_WIDTH + _TEXT_WIDTH, _CHARACTER_WIDTH * len(heading)) + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" '
            f'viewBox="0 0 {width} {top}" role="img" font-family="sans-serif" font-size="12">',
            f"<title>{escape(heading)}</title>",
            f'<rect width="{width}" height="{top}" fill="#ffffff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bars(row: Row, report: BenchReport) -> dict[str, _Bar]:
    bars = {}
    for label, cell in row.cells.items():
        if cell.median:
            text = f"{number(cell.median)} {row.unit}"
            if cell.ratio and label != report.baseline:
                text += f", {times(cell.ratio)}"
            runs = tuple(merit(sample.figure, row.unit) for sample in cell.samples)
            bars[label] = _Bar(text, merit(cell.median, row.unit), runs)
        elif cell.miss:
            bars[label] = _Bar(cell.miss.kind)
    return bars


def _mean_bars(report: BenchReport, known: Mapping[str, _Bar]) -> dict[str, _Bar]:
    return {label: known.get(label, _Bar("no ratios")) for label in report.labels}


def _group(bars: Mapping[str, _Bar], left: int, top: int) -> Iterator[str]:
    best = max(value for bar in bars.values() for value in (bar.merit, *bar.runs))
    scale = _BAR_WIDTH / best if best else 0
    for index, (label, bar) in enumerate(bars.items()):
        y = top + index * _LINE
        yield _text(left - 8, y, label, anchor="end")
        if bar.merit:
            size = f'width="{bar.merit * scale:.1f}" height="{_BAR_HEIGHT}"'
            yield f'<rect x="{left}" y="{y}" {size} fill="{_COLOURS[index % len(_COLOURS)]}"/>'
        if len(bar.runs) > 1:
            start, end = left + min(bar.runs) * scale, left + max(bar.runs) * scale
            span = f"M{start:.1f} {y + _BAR_HEIGHT / 2}m0-3v6v-3H{end:.1f}m0-3v6"  # with a cap at each end
            yield f'<path d="{span}" fill="none" stroke="{_INK}"/>'
        reach = max((bar.merit, *bar.runs)) * scale
        yield _text(left + reach + 6, y, bar.text, _INK if bar.merit else _FAINT_INK)


def _text(
    x: float, top: int, text: str, ink: str = _INK, *, bold: bool = False, anchor: str = "start"
) -> str:
    style = f'fill="{ink}" text-anchor="{anchor}" font-weight="{"bold" if bold else "normal"}"'
    return f'<text x="{x:.1f}" y="{top + _BAR_HEIGHT - 3}" {style}>{escape(text)}</text>'
