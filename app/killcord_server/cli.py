"""The `killcord` command."""

import gc
import signal
import sys
from contextlib import AsyncExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import trio
import typer

from killcord import KillcordError, KVType, Settings, open_engine
from killcord_server import console, server
from killcord_server.http.listening import listen, url_of
from killcord_server.limits import Limits
from killcord_server.load.bench_command import bench

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STRONGER_MODEL = (
    f"No model was named, so this serves {DEFAULT_MODEL}, which is tiny.\n"
    "For a stronger one, name a GGUF file or repo: killcord serve Qwen/Qwen3-4B-GGUF:Q4_K_M"
)

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _option(name: str, description: str, **options: Any) -> Any:
    variable = "KILLCORD_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=description, envvar=variable, **options)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("killcord"))
        raise typer.Exit


@cli.callback()
def killcord(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """An LLM server that stops work nobody waits for."""


@cli.command()
def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            envvar="KILLCORD_MODEL",
            help="A GGUF file, a Hugging Face repo (add :QUANT to pick one), or a safetensors folder.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "0 picks a free one.", min=0, max=65535)] = 8080,
    slots: Annotated[int, _option("slots", "Requests that run at once.")] = Settings.slots,
    queue: Annotated[int, _option("queue", "Requests that may wait; the next gets 429.")] = Settings.queue,
    ctx: Annotated[
        int | None,
        _option("ctx", "The longest request, in tokens.", show_default="the model's own, at most 32768"),
    ] = None,
    kv_tokens: Annotated[
        int | None,
        _option("kv-tokens", "The pool that all requests share.", show_default="32768 if memory allows"),
    ] = None,
    default_max_tokens: Annotated[
        int, _option("default-max-tokens", "The cap on a reply whose request names none.")
    ] = Settings.default_max_tokens,
    threads: Annotated[int | None, _option("threads", "Compute threads.", show_default="one a core")] = None,
    gpu_layers: Annotated[int | None, _option("gpu-layers", "Layers on the GPU.", show_default="all")] = None,
    kv_type: Annotated[KVType, _option("kv-type", "The type of the KV cache.")] = Settings.kv_type,
    flash_attention: Annotated[Literal["auto", "on", "off"], _option("flash-attention", "")] = "auto",
    chat_template: Annotated[
        Path | None,
        _option("chat-template", "A Jinja file, in place of the model's own.", exists=True, dir_okay=False),
    ] = None,
    checkpoint_step: Annotated[
        int, _option("checkpoint-step", "Tokens between checkpoints, on models that need them.")
    ] = Settings.checkpoint_step,
    checkpoint_bytes: Annotated[
        int | None,
        _option(
            "checkpoint-bytes", "The budget for checkpoints.", show_default="a quarter of the free memory"
        ),
    ] = None,
    step_seconds: Annotated[
        float, _option("step-seconds", "The target for one batch.")
    ] = Settings.step_seconds,
    stall_seconds: Annotated[
        float, _option("stall-seconds", "A step this long turns health bad.")
    ] = Settings.stall_seconds,
    send_seconds: Annotated[
        float,
        _option("send-seconds", "A client that takes nothing for this long is dropped.", min=0.1, max=86400),
    ] = Limits.send_seconds,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _option("log-level", "debug adds llama.cpp's own log.")
    ] = "info",
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    console.start_logging(log_level)
    if not model:
        print(_STRONGER_MODEL, flush=True)
    settings = {
        "slots": slots,
        "queue": queue,
        "ctx": ctx,
        "kv_tokens": kv_tokens,
        "default_max_tokens": default_max_tokens,
        "threads": threads,
        "gpu_layers": gpu_layers,
        "kv_type": kv_type,
        "flash_attention": {"auto": None, "on": True, "off": False}[flash_attention],
        "chat_template": chat_template and _read_template(chat_template),
        "checkpoint_step": checkpoint_step,
        "checkpoint_bytes": checkpoint_bytes,
        "step_seconds": step_seconds,
        "stall_seconds": stall_seconds,
    }
    trio.run(_serve, model or DEFAULT_MODEL, settings, host, port, Limits(send_seconds=send_seconds))


cli.command()(bench)


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise KillcordError(f"the chat template {path} is not UTF-8 text") from None


async def _serve(model: str, settings: dict[str, Any], host: str, port: int, limits: Limits) -> None:
    try:
        listeners = await listen(host, port, limits)  # first, so that a taken port costs no download
    except (OSError, UnicodeError) as error:
        raise KillcordError(f"cannot listen on {host} port {port}: {error}") from None
    async with AsyncExitStack() as resources:
        with console.progress_display() as show:
            engine = await resources.enter_async_context(open_engine(model, on_progress=show, **settings))
        gc.freeze()  # what start-up made stays, so that collections need not pause the streams to visit it

        async def until_signalled() -> None:
            # A second signal finds the default handler back in place, and ends the process at once.
            with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                console.announce(engine.info, [url_of(listener) for listener in listeners])
                await anext(signals)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        await server.serve(engine, listeners, limits, until_signalled)


def main() -> None:
    try:
        cli()
    except KillcordError as error:
        sys.exit(f"killcord: {error}")
