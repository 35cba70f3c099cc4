"""`killcord bench`. Every command imports this file, so the benchmark itself is imported on use."""

from pathlib import Path
from typing import Annotated

import typer

from killcord_load import KEY_VARIABLE


def bench(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="OpenAI-compatible servers, each as URL or LABEL=URL."),
    ],
    workloads: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            "-w",
            metavar="NAMES",
            help="From: single, crowd, prefill, fanout, stall, hangup, storm, agent, agent-hybrid, copy, "
            "schema. Separate them with commas.",
            show_default="all",
        ),
    ] = None,
    hybrids: Annotated[
        list[str] | None,
        typer.Option(
            "--hybrid", metavar="LABEL=URL", help="That server with a hybrid model, for agent-hybrid."
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="LABEL", help="What ratios refer to.", show_default="the first")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Runs of each workload on each server.")] = 3,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**53, help="Decides the prompts.", show_default="a new one")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--fields", metavar="LABEL=JSON", help="More fields for that server's requests."),
    ] = None,
    api_keys: Annotated[
        list[str] | None,
        typer.Option("--api-key", metavar="LABEL=KEY", envvar=KEY_VARIABLE, help="That server's API key."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(max=86400, help="Seconds for one measurement, or one wait for quiet.")
    ] = 600,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the results as JSON.")] = None,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Write an SVG chart.")] = None,
) -> None:
    """Benchmark servers from outside, and compare them."""
    from killcord_load.bench.output import run_and_show
    from killcord_load.bench.plan import read_plan

    plan = read_plan(
        urls,
        hybrids=hybrids or (),
        fields=fields or (),
        api_keys=api_keys or (),
        workloads=workloads or (),
        baseline=baseline,
        seed=seed,
        repeats=repeats,
        limit_seconds=timeout,
    )
    run_and_show(plan, json, chart)
