"""The flags of `killcord serve`."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import trio
import typer

from killcord import KillcordError, KVType, Settings
from killcord_server import console, server, startup
from killcord_server.http.access import Access
from killcord_server.limits import Limits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STRONGER_MODEL = (
    f"No model was named, so this serves {DEFAULT_MODEL}, which is tiny.\n"
    "For a stronger one, name a GGUF file or repo: killcord serve Qwen/Qwen3-4B-GGUF:Q4_K_M"
)
_FILE: dict[str, Any] = {"exists": True, "dir_okay": False}
_DAY = 86400
_Switch = Literal["auto", "on", "off"]


def _flag(name: str, description: str, default: str | bool = True, **options: Any) -> Any:
    variable = "KILLCORD_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=description, envvar=variable, show_default=default, **options)


# fmt: off
def serve(
    models: Annotated[list[str] | None, typer.Argument(
        metavar="[NAME=]MODEL...",
        help="GGUF files, Hugging Face repos (add :QUANT to pick one) or safetensors folders. "
        "Also KILLCORD_MODEL, with commas between them.",
        show_default=DEFAULT_MODEL,
    )] = None,
    host: Annotated[str, _flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "0 picks a free one.", min=0, max=65535)] = 8080,
    slots: Annotated[int, _flag("slots", "Requests that run at once.")] = Settings.slots,
    queue: Annotated[int, _flag("queue", "Requests that may wait; the next gets 429.")] = Settings.queue,
    ctx: Annotated[int | None, _flag(
        "ctx", "The longest request, in tokens.", "the model's own, at most 32768")] = None,
    kv_tokens: Annotated[int | None, _flag(
        "kv-tokens", "The pool that all requests share.", "32768 if memory allows")] = None,
    default_max_tokens: Annotated[int, _flag(
        "default-max-tokens", "The cap on a reply whose request names none.")] = Settings.default_max_tokens,
    threads: Annotated[int | None, _flag("threads", "Compute threads.", "one for each free core")] = None,
    gpu_layers: Annotated[int | None, _flag("gpu-layers", "Layers on the GPU.", "all")] = None,
    kv_type: Annotated[KVType, _flag("kv-type", "The type of the KV cache.")] = Settings.kv_type,
    flash_attention: Annotated[_Switch, _flag("flash-attention", "")] = "auto",
    device_sampling: Annotated[_Switch, _flag(
        "device-sampling", "Pick a crowd's likeliest tokens on the GPU.")] = "auto",
    chat_template: Annotated[Path | None, _flag(
        "chat-template", "A Jinja file, in place of the model's own.", **_FILE)] = None,
    checkpoint_step: Annotated[int, _flag(
        "checkpoint-step", "Tokens between checkpoints, where a model needs them.",
    )] = Settings.checkpoint_step,
    checkpoint_bytes: Annotated[int | None, _flag(
        "checkpoint-bytes", "The budget for checkpoints.", "a quarter of the free memory")] = None,
    no_drafts: Annotated[bool, _flag("no-drafts", "Never compute guessed tokens ahead.")] = False,
    step_seconds: Annotated[float, _flag(
        "step-seconds", "The target for one batch.")] = Settings.step_seconds,
    delivery_seconds: Annotated[float, _flag(
        "delivery-seconds", "How long tokens in mid-stream may wait for more.")] = Settings.delivery_seconds,
    stall_seconds: Annotated[float, _flag(
        "stall-seconds", "A step this long turns health bad.")] = Settings.stall_seconds,
    idle_unload_seconds: Annotated[float | None, _flag(
        "idle-unload-seconds", "Unload a model that has been unused this long.", "never", min=0.01)] = None,
    send_seconds: Annotated[float, _flag(
        "send-seconds", "A client that takes nothing for this long is dropped.", min=0.1, max=_DAY,
    )] = Limits.send_seconds,
    drain_seconds: Annotated[float, _flag(
        "drain-seconds", "How long SIGTERM waits for open requests.", min=0, max=_DAY,
    )] = Limits.drain_seconds,
    max_connections: Annotated[int, _flag(
        "max-connections", "Open connections; the next gets 503.", min=1)] = Limits.connections,
    api_keys: Annotated[list[str] | None, _flag(
        "api-key", "A key that clients must send. Repeat it for several.", False)] = None,
    api_key_file: Annotated[Path | None, _flag(
        "api-key-file", "A file with a key on each line.", **_FILE)] = None,
    operator_keys: Annotated[list[str] | None, _flag(
        "operator-key", "A key that may also unload models and cancel any request.", False)] = None,
    operator_key_file: Annotated[Path | None, _flag(
        "operator-key-file", "A file with such a key on each line.", **_FILE)] = None,
    no_api_key: Annotated[bool, _flag("no-api-key", "Listen beyond loopback with no key.")] = False,
    allow_hosts: Annotated[list[str] | None, _flag(
        "allow-host", "A domain by which a server with no key may be reached.", False)] = None,
    allow_origins: Annotated[list[str] | None, _flag(
        "allow-origin", "An origin whose web pages may use the server, or *.", False)] = None,
    tls_cert: Annotated[Path | None, _flag("tls-cert", "A PEM certificate chain.", **_FILE)] = None,
    tls_key: Annotated[Path | None, _flag("tls-key", "Its key, if in another file.", **_FILE)] = None,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _flag(
        "log-level", "debug adds llama.cpp's own log.")] = "info",
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs."""
    dropped_lines = console.start_logging(log_level)
    models = models or [model for model in os.environ.get("KILLCORD_MODEL", "").split(",") if model]
    if not models:
        print(_STRONGER_MODEL, flush=True)
    if tls_key and not tls_cert:
        raise KillcordError("--tls-key needs --tls-cert")
    settings = {
        "slots": slots,
        "queue": queue,
        "ctx": ctx,
        "kv_tokens": kv_tokens,
        "default_max_tokens": default_max_tokens,
        "threads": threads,
        "gpu_layers": gpu_layers,
        "kv_type": kv_type,
        "flash_attention": _chosen(flash_attention),
        "device_sampling": _chosen(device_sampling),
        "chat_template": chat_template and _read_text(chat_template),
        "checkpoint_step": checkpoint_step,
        "checkpoint_bytes": checkpoint_bytes,
        "drafts": not no_drafts,
        "step_seconds": step_seconds,
        "delivery_seconds": delivery_seconds,
        "stall_seconds": stall_seconds,
    }
    access = Access(
        keys=_keys("API", api_keys, api_key_file),
        operator_keys=_keys("operator", operator_keys, operator_key_file),
        hosts=allow_hosts or (),
        origins=allow_origins or (),
    )
    plan = startup.Plan(
        models=models or [DEFAULT_MODEL],
        settings=settings,
        idle_seconds=idle_unload_seconds or math.inf,
        host=host,
        port=port,
        access=access,
        open_to_all=no_api_key,
        tls=server.tls_context(tls_cert, tls_key) if tls_cert else None,
        limits=Limits(send_seconds=send_seconds, drain_seconds=drain_seconds, connections=max_connections),
        dropped_lines=dropped_lines,
    )
    trio.run(startup.run, plan)
# fmt: on


def _chosen(switch: _Switch) -> bool | None:
    return None if switch == "auto" else switch == "on"


def _keys(kind: str, given: list[str] | None, file: Path | None) -> list[str]:
    lines = _read_text(file).splitlines() if file else []
    keys = [key.strip() for key in (*(given or ()), *(re.sub(r"(^|\s)#.*", "", line) for line in lines))]
    keys = [key for key in keys if key]
    if (given or file or f"KILLCORD_{kind.upper()}_KEY" in os.environ) and not keys:
        raise KillcordError(f"the {kind} key is empty")  # A server meant to have one must not start open.
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise KillcordError(f"an {kind} key has characters that no HTTP header can carry")
    return keys


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise KillcordError(f"{path} is not UTF-8 text") from None
