"""One run as the command line shows it: progress on standard error, the results on standard output."""

import sys
from pathlib import Path

from killcord import KillcordError
from killcord_load import terminal
from killcord_load.bench.chart import render_chart
from killcord_load.bench.plan import BenchPlan
from killcord_load.bench.results import BenchReport, Miss
from killcord_load.bench.run import Benchmark
from killcord_load.bench.text import render_table, trial_line


def run_and_show(plan: BenchPlan, json_path: Path | None, chart_path: Path | None) -> None:
    terminal.require_writable(json_path, chart_path)
    print(f"Seed {plan.seed}. Calibrating and warming up.", file=sys.stderr)
    race = Benchmark(plan, lambda trial: print(trial_line(trial, plan.repeats), file=sys.stderr))
    try:
        terminal.run_until_interrupted(race.run)
    finally:
        if race.trials:
            _show(race.report(), json_path, chart_path)
    misses = [trial.outcome.kind for trial in race.trials if isinstance(trial.outcome, Miss)]
    if "failed" in misses:
        raise KillcordError(f"{misses.count('failed')} of {len(race.trials)} measurements failed")


def _show(report: BenchReport, json_path: Path | None, chart_path: Path | None) -> None:
    print(render_table(report), flush=True)
    if json_path:
        terminal.write_result(json_path, terminal.json_text(report))
    if chart_path:
        terminal.write_result(chart_path, render_chart(report))
