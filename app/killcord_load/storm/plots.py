"""A report's plots, as SVG for the page, whose style sheet colours them."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from killcord_load.storm.report import Percentiles, PhaseFigures, Point, StormReport
from killcord_load.storm.tables import PERCENTILES, milliseconds

_WIDTH, _HEIGHT = 900, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 884, 18, 126
_HALF_WIDTH = 440
_BAR_LEFT, _BAR_WIDTH, _BAR_HEIGHT = 40, 270, 14


def time_plots(report: StormReport) -> Iterator[str]:
    yield _over_time(report, "Patient clients, tokens/s", lambda point: point.tokens_per_second, marked=True)
    yield _over_time(report, "Hang-ups a second", lambda point: point.hangups_per_second)
    if any(point.load is not None for point in report.timeline):
        yield _over_time(report, "Requests on the server, by its own count", lambda point: point.load)


def wait_plots(report: StormReport) -> Iterator[str]:
    yield _waits(report, "Time to the first token, ms", lambda phase: phase.first_token_seconds)
    yield _waits(report, "Gaps in a stream, ms", lambda phase: phase.gap_seconds)


def _over_time(
    report: StormReport, title: str, value_of: Callable[[Point], float | None], marked: bool = False
) -> str:
    """`marked` adds the baseline's level and the failures."""
    known = [(point, value) for point in report.timeline if (value := value_of(point)) is not None]
    storm, recovery = report.phases["storm"], report.phases["recovery"]
    end, level = recovery.start_seconds + recovery.seconds, report.phases["baseline"].tokens_per_second
    heights = _ticks(max([1, level * marked, *(value for _, value in known)]), 3)

    def x(seconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * min(1, seconds / end), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / heights[-1], 1)

    start, stop = x(storm.start_seconds), x(recovery.start_seconds)
    shapes = [f'<path class="band" d="M{start} {_TOP}H{stop}V{_BOTTOM}H{start}z"/>']
    shapes.append(_text((start + stop) / 2, _TOP - 5, "storm", "middle"))
    for height in heights:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y(height)}H{_RIGHT}"/>')
        shapes.append(_text(_LEFT - 6, y(height) + 4, f"{height:,g}", "end"))
    shapes += [_text(x(at), _BOTTOM + 16, f"{at:g} s", "middle") for at in _ticks(end, 10) if at <= end]
    # The last span is cut off by the run's end, and would look like a collapse.
    line = " ".join(f"{x(p.start_seconds + p.seconds / 2)},{y(value)}" for p, value in known[:-1])
    shapes.append(f'<polyline class="line" points="{line}"/>')
    if marked:
        shapes.append(f'<path class="level" d="M{_LEFT} {y(level)}H{_RIGHT}"/>')
        for at in sorted({round(x(failure.failed_seconds)) for failure in report.failures}):
            shapes.append(f'<path class="failure" d="M{at} {_BOTTOM}v-12"/>')
        title += " (dashed: the baseline" + ("; red: failures)" if report.failures else ")")
    return _figure(title, _WIDTH, _HEIGHT, shapes)


def _waits(report: StormReport, title: str, waits_of: Callable[[PhaseFigures], Percentiles | None]) -> str:
    phases = {name: waits for name in ("baseline", "storm") if (waits := waits_of(report.phases[name]))}
    longest = max((waits.max for waits in phases.values()), default=0) or 1
    shapes, top = [], 4
    for at in PERCENTILES:
        shapes.append(_text(_BAR_LEFT - 8, top + _BAR_HEIGHT + 4, at, "end"))
        for name, waits in phases.items():
            seconds = getattr(waits, at)
            width = max(1, round(_BAR_WIDTH * seconds / longest, 1))
            shapes.append(
                f'<path class="{name}" d="M{_BAR_LEFT} {top}h{width}v{_BAR_HEIGHT - 1}h-{width}z"/>'
            )
            shapes.append(_text(_BAR_LEFT + width + 6, top + 11, f"{milliseconds(seconds)} {name}"))
            top += _BAR_HEIGHT
        top += 8
    return _figure(title, _HALF_WIDTH, _HEIGHT, shapes)


def _ticks(most: float, count: int) -> list[float]:
    """Round values from 0 to `most` or just beyond, in at most `count` steps."""
    power = 10.0 ** math.floor(math.log10(most / count))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * count >= most)
    return [step * index for index in range(math.ceil(most / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, width: int, height: int, shapes: Sequence[str]) -> str:
    opening = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{opening}{''.join(shapes)}</svg></figure>"
