"""`killcord serve`: from its flags to a running server, and back down on a signal."""

import gc
import ipaddress
import os
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import trio
import typer
from trio_util import run_and_cancelling

from killcord import (
    KillcordError,
    LocalModel,
    Settings,
    fetch_model,
    open_engine,
    plan_model,
    unused_gpu_advice,
)
from killcord_server import console, process, server, watchdog
from killcord_server.flags import from_flags, with_flags
from killcord_server.http.access import Access
from killcord_server.http.service import Service
from killcord_server.server import listen, url_of
from killcord_server.settings import Limits, ServerSettings, read_keys

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STRONGER_MODEL = (
    f"No model was named, so this serves {DEFAULT_MODEL}, which is tiny.\n"
    "For a stronger one, name a GGUF file or repo: killcord serve Qwen/Qwen3-4B-GGUF:Q4_K_M"
)
_MODELS = typer.Argument(
    metavar="[NAME=]MODEL...",
    help="GGUF files, Hugging Face repos (add :QUANT to pick one) or safetensors folders. "
    "Also KILLCORD_MODEL, with commas between them.",
    show_default=DEFAULT_MODEL,
)
_MODEL = typer.Option("--model", "-m", "--hf-repo", "-hf", help="A model, named as llama-server does.")
_ALIAS = re.compile(r"([\w.:-]+)=(.+)", re.DOTALL)


@with_flags(Settings, ServerSettings, Limits)
def serve(
    models: Annotated[list[str] | None, _MODELS] = None,
    model: Annotated[list[str] | None, _MODEL] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print where each model would go, and end.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs."""
    models = [*(models or ()), *(model or ())] or [
        model for model in os.environ.get("KILLCORD_MODEL", "").split(",") if model
    ]
    if not models:
        print(_STRONGER_MODEL, flush=True)
    if advice := unused_gpu_advice():
        print(advice, flush=True)
    each = [(model, from_flags(Settings, flags)) for model in models or [DEFAULT_MODEL]]
    if dry_run:
        trio.run(_print_plans, each)
        return
    trio.run(_watched, each, from_flags(ServerSettings, flags), from_flags(Limits, flags))


async def _print_plans(models: Sequence[tuple[str, Settings]]) -> None:
    """Each as if it were loaded alone."""
    for model, given in models:
        with console.ProgressDisplay() as progress:
            name, local, settings = await _fetch(model, given, progress)
            plan = await plan_model(local, settings)
        print(f"{name}: {plan.description}", *plan.lines(), sep="\n")


async def _watched(models: Sequence[tuple[str, Settings]], own: ServerSettings, limits: Limits) -> None:
    # The watchdog takes the descriptor by which a signal wakes trio, so it does the waking.
    async with (
        run_and_cancelling(trio.lowlevel.wait_readable, watchdog.start(limits.drain_seconds))
        if os.name == "posix"
        else nullcontext()
    ):
        await run(models, own, limits)


async def run(models: Sequence[tuple[str, Settings]], own: ServerSettings, limits: Limits) -> None:
    """All that can be refused cheaply comes before a download."""
    dropped_lines = console.start_logging(own.log_level)
    access = Access(
        keys=read_keys("API", own.api_key, own.api_key_file),
        operator_keys=read_keys("operator", own.operator_key, own.operator_key_file),
        hosts=own.allow_host or (),
        origins=own.allow_origin or (),
    )
    tls = server.tls_context(own.tls_cert, own.tls_key) if own.tls_cert else None
    process.prepare(limits.max_connections)
    listeners = await _listen(own, limits, has_keys=bool(access.all_keys))
    with console.ProgressDisplay() as progress:
        # All are fetched now, since a request must never cause a download.
        openers = [_opener(*await _fetch(model, settings, progress)) for model, settings in models]
        async with server.open_service(openers, limits, dropped_lines) as service:
            async with service.models.all[0].use() as engine:
                progress.close()
                first, *others = (name for name, _ in openers)
                urls = [url_of(listener, secure=tls is not None) for listener in listeners]
                announce = partial(console.announce, first, engine.info, others, urls)
            del engine
            gc.freeze()  # so that collections need not pause the streams to visit what start-up made
            await server.serve(service, listeners, partial(_until_signalled, service, announce), access, tls)


async def _fetch(
    model: str, settings: Settings, progress: console.ProgressDisplay
) -> tuple[str, LocalModel, Settings]:
    alias = None if await trio.Path(model).exists() else _ALIAS.fullmatch(model)
    local = await fetch_model(alias[2] if alias else model, progress.show, with_head=settings.wants_head)
    if isinstance(settings.draft, str):
        settings = replace(settings, draft=await fetch_model(settings.draft, progress.show, with_head=False))
    return alias[1] if alias else local.name, local, replace(settings, on_progress=progress.show)


def _opener(name: str, local: LocalModel, settings: Settings) -> tuple[str, server.Opener]:
    return name, lambda observer: open_engine(local, **vars(replace(settings, observer=observer)))


async def _listen(own: ServerSettings, limits: Limits, *, has_keys: bool) -> list[trio.SocketListener]:
    try:
        listeners = await listen(own.host, own.port, limits)
    except (OSError, UnicodeError) as error:
        raise KillcordError(f"cannot listen on {own.host} port {own.port}: {error}") from None
    addresses = (ipaddress.ip_address(listener.socket.getsockname()[0]) for listener in listeners)
    if not (has_keys or own.no_api_key or all(address.is_loopback for address in addresses)):
        raise KillcordError(
            f"{own.host} is reachable from other machines: give --api-key, or --no-api-key to let anyone in"
        )
    return listeners


async def _until_signalled(service: Service, announce: Callable[[], None]) -> None:
    for number in watchdog.STOP_SIGNALS:  # The receiver puts these back, for a second signal to find.
        signal.signal(number, signal.SIG_DFL)
    with trio.open_signal_receiver(*watchdog.STOP_SIGNALS) as signals:
        announce()
        async with run_and_cancelling(process.tidy, service):
            received = await anext(signals)
    if received == signal.SIGTERM:
        await server.drain(service)
