"""Killcord beside llama-server, with its default flags and with the best for each row, on everyday work.

Run it on a quiet machine: uv run python tests/benchmarks/everyday.py LLAMA_SERVER [ROW...]
"""

import argparse
import shlex
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import httpx
import trio
from wide import SMOLLM, is_healthy

import killcord
from killcord.testing.random_weights import write_random_model
from killcord_load import terminal
from killcord_load.bench import text
from killcord_load.bench.measuring import Timing
from killcord_load.bench.plan import BenchPlan, Target
from killcord_load.bench.results import Miss, summarise
from killcord_load.bench.run import Benchmark
from killcord_load.bench.workloads import WORKLOADS
from killcord_load.client.wire import Address
from killcord_load.options import new_seed

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
SMALL = f"{SMOLLM}:Q8_0"
RANDOM_SHAPES = {"hybrid": "hybrid-93m", "small-pool-hybrid": "hybrid-93m", "window": "window-93m"}
EVERYDAY = [name for name, workload in WORKLOADS.items() if workload.group == "everyday work"]
PEERS = ("default", "best")
# Where a row has none, no flag is known to beat the defaults, and their figures fill both columns.
BEST_FLAGS = {
    "edit": "--spec-type ngram-simple",
    "prompt": "--no-repack",
    "deep": "-np 4 -no-kvu",
    "hybrid-copy": "--spec-type ngram-mod",
    "window-copy": "--spec-type ngram-mod",
    "extract": "--spec-type ngram-simple",
    "stall": "-np 16 -kvu -b 64",
    "storm": "-np 16 -kvu -b 64",
    "crowd": "-np 16 -kvu",
    "fanout": "-np 1",
}
# Tokens in the pool, the same on every side. The large model's take 192 KiB each.
POOLS = {"large": 8192, "large-draft": 8192, "small-pool": 8192, "small-pool-hybrid": 8192}
USUAL_POOL = 32768


async def model_of(variant, folder):
    path = (await killcord.fetch_model(LARGE if variant.startswith("large") else SMALL)).path
    if not (shape := RANDOM_SHAPES.get(variant)):
        return path
    if not (random_model := folder / f"{shape}.gguf").exists():
        write_random_model(random_model, shape, vocabulary_from=path, quant="Q8_0")
    return random_model


async def commands_of(row, options, folder):
    workload = WORKLOADS[row]
    model, pool = await model_of(workload.variant, folder), str(POOLS.get(workload.variant, USUAL_POOL))
    commands = {"default": [options.llama_server, "-m", model, "-c", pool]}
    if row in BEST_FLAGS:
        commands["best"] = commands["default"] + BEST_FLAGS[row].split()
    ours = [sys.executable, "-m", "killcord_server", "serve", model, "--kv-tokens", pool]
    if workload.restarts and not options.no_cache_dir:
        ours += ["--cache-dir", folder / "cache"]
    if workload.variant == "large-draft":  # llama-server gets none, since it is slower with one.
        ours += ["--draft", await model_of("main", folder)]
    return commands | {"killcord": ours + shlex.split(options.killcord_flags)}


async def serve(label, command, workload, folder, task_status):
    """Gives a `Target`. Its restart command ends the process, and this task starts the next."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log, pid_file = f"http://127.0.0.1:{port}", folder / f"{label}.log", folder / f"{label}.pid"
    stop = f"pid=$(cat {shlex.quote(str(pid_file))}); kill $pid && while kill -0 $pid; do sleep 0.02; done"
    target = Target(label, {workload.variant: Address.parse(url)}, stop)
    while True:
        with log.open("w") as output:
            process = await trio.lowlevel.open_process(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            pid_file.write_text(str(process.pid))
            with httpx.Client() as http:
                while process.poll() is None and not await trio.to_thread.run_sync(is_healthy, http, url):
                    await trio.sleep(0.05)
            has_started = process.poll() is None
            if has_started and target:
                task_status.started(target)
                target = None
            await process.wait()
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
        if not (has_started and workload.restarts):
            raise killcord.KillcordError(f"{label} has ended:\n{log.read_text()[-2000:]}")


async def run_row(row, plan, options, folder, trials):
    def record(trial):
        print(text.trial_line(trial, plan.repeats), file=sys.stderr, flush=True)
        trials.append(trial)
        if trial.label == "default" and row not in BEST_FLAGS:
            trials.append(replace(trial, label="best"))

    commands = await commands_of(row, options, folder)
    async with trio.open_nursery() as servers:
        targets = [await servers.start(serve, *side, WORKLOADS[row], folder) for side in commands.items()]
        await Benchmark(replace(plan, targets=targets, workloads=[row]), record).run()
        servers.cancel_scope.cancel()


def render(reports):
    """Each report has one of the peers as its baseline."""
    first, rows, notes = reports[0], [], []
    for name, row in first.workloads.items():
        figures = [text.cell_text(cell, with_ratio=False) for cell in row.cells.values()]
        ratios = [report.workloads[name].cells["killcord"].ratio for report in reports]
        if name not in BEST_FLAGS:
            figures[1] = "the same"
        rows.append(
            [name, f"{row.figure}, {row.unit}", *figures, *(text.times(it) if it else "" for it in ratios)]
        )
        for label, cell in row.cells.items():
            details = ", ".join(f"{key} {terminal.number(value)}" for key, value in cell.details.items())
            if (cell.miss or details) and (label != "best" or name in BEST_FLAGS):
                notes.append(f"{name} on {label}: {cell.miss.reason if cell.miss else details}")
    for group in first.headlines:
        headlines = [report.headlines.get(group, {}).get("killcord") for report in reports]
        rows.append(
            [
                group,
                text.HEADLINE_FIGURE,
                "",
                "",
                "",
                *(text.headline_text(it) if it else "" for it in headlines),
            ]
        )
    head = [
        "Row",
        "Figure (spread)",
        "llama-server",
        "Its best flags",
        "Killcord",
        "Over default",
        "Over best",
    ]
    caption = f"Seed {first.seed}, medians of {first.repeats}"
    return terminal.plain_text(
        [*notes, *text.rerun_notes(first), caption, terminal.Table(head, rows, range(2, len(head)))]
    )


def read_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_server")
    parser.add_argument(
        "rows", nargs="*", help=f"any workloads of killcord bench (default: {' '.join(EVERYDAY)})"
    )
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=new_seed())
    parser.add_argument("--killcord-flags", default="", help="more flags, as in --killcord-flags='--slots 4'")
    parser.add_argument("--no-cache-dir", action="store_true", help="restart Killcord without a disk cache")
    parser.add_argument("--json", type=Path, help="also write the report against the default flags")
    options = parser.parse_intermixed_args()
    if unknown := set(options.rows) - set(WORKLOADS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    return options


def main():
    options, trials = read_options(), []
    plan = BenchPlan(
        targets=[Target(label, {}) for label in (*PEERS, "killcord")],
        baseline="default",
        workloads=list(dict.fromkeys(options.rows)) or EVERYDAY,
        seed=options.seed,
        repeats=options.repeats,
        timing=Timing(limit_seconds=600),
    )

    async def run():
        with tempfile.TemporaryDirectory() as folder:
            for row in plan.workloads:
                await run_row(row, plan, options, Path(folder), trials)

    try:
        terminal.run_until_interrupted(run)
    finally:
        reports = [summarise(replace(plan, baseline=peer), [], trials) for peer in PEERS]
        print(render(reports))
        terminal.write_if_asked(options.json, terminal.render_json, reports[0])
    return any(isinstance(trial.outcome, Miss) for trial in trials)


if __name__ == "__main__":
    sys.exit(main())
