"""`killcord bench`: progress on standard error, the results on standard output."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from killcord import KillcordError
from killcord_load import terminal
from killcord_load.bench.chart import render_chart
from killcord_load.bench.plan import BenchOptions, read_plan
from killcord_load.bench.results import Miss
from killcord_load.bench.run import Benchmark
from killcord_load.bench.text import render_table, trial_line
from killcord_server.load import add_flags, read_flags


def bench(
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the results as JSON.")] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Write an SVG chart.")] = None,
    **flags: Any,
) -> None:
    """Benchmark servers from outside, and compare them."""
    plan = read_plan(BenchOptions(**read_flags(BenchOptions, flags)))
    terminal.require_writable(json, chart)
    print(f"Seed {plan.seed}. Calibrating and warming up.", file=sys.stderr)
    benchmark = Benchmark(plan, lambda trial: print(trial_line(trial, plan.repeats), file=sys.stderr))
    try:
        terminal.run_until_interrupted(benchmark.run)
    finally:
        if benchmark.trials:
            report = benchmark.report()
            print(render_table(report), flush=True)
            terminal.write_if_asked(json, terminal.render_json, report)
            terminal.write_if_asked(chart, render_chart, report)
    misses = [trial.outcome.kind for trial in benchmark.trials if isinstance(trial.outcome, Miss)]
    if "failed" in misses:
        raise KillcordError(f"{misses.count('failed')} of {len(benchmark.trials)} measurements failed")


add_flags(bench, BenchOptions)
