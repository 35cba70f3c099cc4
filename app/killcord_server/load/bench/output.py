"""One run as the command line shows it: progress on standard error, the results on standard output."""

import os
import sys
from pathlib import Path

import msgspec
import trio

from killcord import KillcordError
from killcord_server.load.bench import wording
from killcord_server.load.bench.chart import render_chart
from killcord_server.load.bench.plan import Plan
from killcord_server.load.bench.race import Race
from killcord_server.load.bench.results import Miss, Report
from killcord_server.load.bench.table import render_table


def run_and_show(plan: Plan, json_path: Path | None, chart_path: Path | None) -> None:
    for path in (json_path, chart_path):
        if path and not os.access(path if path.exists() else path.parent, os.W_OK):
            raise KillcordError(f"cannot write {path}")  # now, not after an hour of measuring
    print(f"Seed {plan.seed}. Calibrating and warming up.", file=sys.stderr)
    race = Race(plan, lambda trial: print(wording.trial_line(trial, plan.repeats), file=sys.stderr))
    try:
        trio.run(race.run)
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt):  # Ctrl-C inside a nursery
            raise KeyboardInterrupt from None
        raise
    finally:
        if race.trials:
            _show(race.report(), json_path, chart_path)
    misses = [trial.outcome.kind for trial in race.trials if isinstance(trial.outcome, Miss)]
    if "failed" in misses:
        raise KillcordError(f"{misses.count('failed')} of {len(race.trials)} measurements failed")


def _show(report: Report, json_path: Path | None, chart_path: Path | None) -> None:
    print(render_table(report), flush=True)
    try:
        if json_path:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if chart_path:
            chart_path.write_text(render_chart(report), encoding="utf-8")
    except OSError as error:
        raise KillcordError(f"cannot write the results: {error}") from None
