"""`killcord storm`. Every command imports this file, so the storm itself is imported on use."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from killcord_load import KEY_VARIABLE

CHECK_FAILED = 3  # 1 is a storm that could not be run, and 2 a mistake in the options

_SERVER, _STORM, _CLIENTS, _RESULTS = "The server", "The storm", "The clients", "The results"


def _option(panel: str, description: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel, **options)


def storm(
    url: Annotated[str, typer.Argument(metavar="URL", help="An OpenAI- or Anthropic-compatible server.")],
    api: Annotated[Literal["openai", "anthropic"], _option(_SERVER, "The API to speak.")] = "openai",
    api_key: Annotated[str | None, _option(_SERVER, "Its API key.", envvar=KEY_VARIABLE)] = None,
    fields: Annotated[str, _option(_SERVER, "More fields for each request.", metavar="JSON")] = "{}",
    status: Annotated[bool, _option(_SERVER, "Read its own figures. Not behind a balancer.")] = True,
    hangups: Annotated[int | None, _option(_STORM, "End after so many hang-ups.")] = None,
    seconds: Annotated[
        float | None, _option(_STORM, "End after so long.", show_default="20, or 3600 with --hangups")
    ] = None,
    rate: Annotated[float, _option(_STORM, "Leavers a second.")] = 4.0,
    burst: Annotated[int, _option(_STORM, "Leavers that arrive together.")] = 1,
    concurrency: Annotated[int, _option(_STORM, "The most sockets that leavers have open.")] = 64,
    moments: Annotated[str, _option(_STORM, "When they leave.")] = "queued,prefill,stream,unstreamed,upload",
    ways: Annotated[str, _option(_STORM, "How they leave.")] = "fin,rst,half-close,h2-reset,stop-reading",
    seed: Annotated[
        int | None, _option(_STORM, "Decides who comes when.", min=0, max=2**53, show_default="a new one")
    ] = None,
    baseline_seconds: Annotated[float, _option(_STORM, "Of calm before the storm.")] = 5.0,
    patients: Annotated[int, _option(_CLIENTS, "Clients that wait for every reply.")] = 2,
    patient_tokens: Annotated[int, _option(_CLIENTS, "The length of their replies.")] = 64,
    leaver_tokens: Annotated[int, _option(_CLIENTS, "The length that leavers ask for.")] = 1000,
    prompt_tokens: Annotated[int, _option(_CLIENTS, "The length of a prompt.")] = 40,
    prefill_tokens: Annotated[int, _option(_CLIENTS, "That of a prompt which is left in prefill.")] = 1000,
    patience_seconds: Annotated[float, _option(_CLIENTS, "The longest that a leaver waits.")] = 0.5,
    hold_seconds: Annotated[float, _option(_CLIENTS, "How long one that does not close stays.")] = 1.0,
    timeout_seconds: Annotated[float, _option(_CLIENTS, "For warm-up, one reply, and recovery.")] = 60.0,
    min_share: Annotated[float, _option(_RESULTS, "Fail below this share of the baseline.")] = 0.0,
    max_recovery_seconds: Annotated[float, _option(_RESULTS, "Fail if recovery takes longer.")] = 3.0,
    settle_seconds: Annotated[float, _option(_RESULTS, "What is held for longer has leaked.")] = 15.0,
    json: Annotated[Path | None, _option(_RESULTS, "Write the results as JSON.", dir_okay=False)] = None,
    html: Annotated[Path | None, _option(_RESULTS, "Write a page with plots.", dir_okay=False)] = None,
) -> None:
    """Test a server with clients that hang up, and see what that costs the others."""
    from dataclasses import replace

    from killcord_load.storm.output import run_and_show
    from killcord_load.storm.plan import StormPlan
    from killcord_load.terminal import json_object

    plan = StormPlan(
        url,
        api=api,
        api_key=api_key,
        fields=json_object(fields),
        read_status=status,
        hangups=hangups,
        seconds=seconds,
        rate=rate,
        burst=burst,
        concurrency=concurrency,
        moments=[moment.strip() for moment in moments.split(",")],
        ways=[way.strip() for way in ways.split(",")],
        baseline_seconds=baseline_seconds,
        patients=patients,
        patient_tokens=patient_tokens,
        leaver_tokens=leaver_tokens,
        prompt_tokens=prompt_tokens,
        prefill_tokens=prefill_tokens,
        patience_seconds=patience_seconds,
        hold_seconds=hold_seconds,
        timeout_seconds=timeout_seconds,
        min_share=min_share,
        max_recovery_seconds=max_recovery_seconds,
        settle_seconds=settle_seconds,
    )
    if not run_and_show(plan if seed is None else replace(plan, seed=seed), json, html).passed:
        raise typer.Exit(CHECK_FAILED)
