"""A report as one HTML page that needs nothing else, and runs nothing."""

from collections.abc import Sequence
from datetime import UTC, datetime
from html import escape

from killcord_load.storm import plots, tables
from killcord_load.storm.report import StormReport
from killcord_load.terminal import Table

_STYLE = """
:root { color-scheme: light dark }
body { --faint: #777; --rule: #8884; --calm: #1f83c4; --storm: #e69f00; --bad: #d53e2a }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 900px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 }
h1.failed, tr.failed { color: var(--bad) }
p { margin: .3rem 0; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; margin: 1.5rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .8rem; border-bottom: 1px solid var(--rule) }
th:first-child { width: 30% }
.number { text-align: right }
.pair { display: flex; flex-wrap: wrap; column-gap: 20px }
.pair figure { flex: 1 1 320px }
figure { margin: 1rem 0 0 }
figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: var(--faint) }
.band { fill: var(--storm); opacity: .15 }
.grid { stroke: var(--rule) }
.line { fill: none; stroke: var(--calm); stroke-width: 2; stroke-linejoin: round }
.level { stroke: var(--faint); stroke-dasharray: 5 4 }
.failure { stroke: var(--bad); stroke-width: 2 }
.baseline { fill: var(--calm) }
.storm { fill: var(--storm) }
"""


def render_page(report: StormReport) -> str:
    verdict = escape(tables.verdict(report))
    started = datetime.fromtimestamp(report.started_unix_time, UTC)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" """
            """content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>killcord storm: {verdict}</title><style>{_STYLE}</style>",
            f'<h1 class="{"passed" if report.passed else "failed"}">{verdict}</h1>',
            f"<p>killcord storm on {escape(tables.caption(report))}, {started:%Y-%m-%d %H:%M} UTC</p>",
            _table(tables.checks_table(report), [not check.passed for check in report.checks]),
            *plots.time_plots(report),
            f'<div class="pair">{"".join(plots.wait_plots(report))}</div>',
            *(_table(table, [False] * len(table.rows)) for table in tables.figure_tables(report)),
            *(f"<p>{escape(note)}</p>" for note in tables.notes(report)),
            "</html>\n",
        ]
    )


def _table(table: Table, failed: Sequence[bool]) -> str:
    def row(tag: str, cells: Sequence[str], failed: bool = False) -> str:
        styles = (' class="number"' * (index in table.numeric) for index in range(len(cells)))
        inside = (f"<{tag}{style}>{escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True))
        return ('<tr class="failed">' if failed else "<tr>") + "".join(inside) + "</tr>"

    body = (row("td", cells, marked) for cells, marked in zip(table.rows, failed, strict=True))
    return f"<table>{row('th', table.head)}{''.join(body)}</table>"
