"""One storm as the command line shows it: progress on standard error, the results on standard output."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import rich.console
import rich.progress

from killcord_load import terminal
from killcord_load.storm.page import render_page
from killcord_load.storm.plan import StormPlan
from killcord_load.storm.report import StormProgress, StormReport
from killcord_load.storm.run import run_storm
from killcord_load.storm.tables import render_text


def run_and_show(plan: StormPlan, json_path: Path | None, html_path: Path | None) -> StormReport:
    terminal.require_writable(json_path, html_path)
    print(f"Seed {plan.seed}.", file=sys.stderr)
    with _progress_display() as show:
        report = terminal.run_until_interrupted(partial(run_storm, plan, show))
    print(render_text(report), flush=True)
    if json_path:
        terminal.write_result(json_path, terminal.json_text(report))
    if html_path:
        terminal.write_result(html_path, render_page(report))
    return report


@contextmanager
def _progress_display() -> Iterator[Callable[[StormProgress], None]]:
    """A bar on a terminal. In a log, a line for each stage and each tenth of the storm."""
    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=1)
    logged: set[tuple[str, int]] = set()

    def show(progress: StormProgress) -> None:
        line = (
            f"{progress.stage}: {progress.hangups:,} hang-ups, {progress.failures:,} patient requests failed"
        )
        bar.update(task, completed=progress.share, description=line)
        if bar.disable and (step := (progress.stage, int(progress.share * 10))) not in logged:
            logged.add(step)
            print(line, file=sys.stderr)

    with bar:
        yield show
