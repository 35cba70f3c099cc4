"""`killcord storm`: progress on standard error, the results on standard output."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import rich.console
import rich.progress
import typer

from killcord_load import terminal
from killcord_load.storm import StormPlan, StormProgress, run_storm
from killcord_load.storm.page import render_page
from killcord_load.storm.plan import RESULTS_PANEL
from killcord_load.storm.tables import render_text
from killcord_server.load import add_flags, read_flags

CHECK_FAILED = 3  # 1 is a storm that could not be run, and 2 a mistake in the options

_file = partial(typer.Option, dir_okay=False, rich_help_panel=RESULTS_PANEL)


def storm(
    json: Annotated[Path | None, _file(help="Write the results as JSON.")] = None,
    html: Annotated[Path | None, _file(help="Write a page with plots.")] = None,
    **flags: Any,
) -> None:
    """Test a server with clients that hang up, and see what that costs the others."""
    plan = StormPlan(**read_flags(StormPlan, flags))
    terminal.require_writable(json, html)
    print(f"Seed {plan.seed}.", file=sys.stderr)
    with _progress_display() as show:
        report = terminal.run_until_interrupted(partial(run_storm, plan, show))
    print(render_text(report), flush=True)
    terminal.write_if_asked(json, terminal.render_json, report)
    terminal.write_if_asked(html, render_page, report)
    if not report.passed:
        raise typer.Exit(CHECK_FAILED)


add_flags(storm, StormPlan)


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
