"""The settings of the server itself. Those of a model are `killcord.Settings`.

A field with a description is a flag of `killcord serve`, and a variable.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from killcord import KillcordError
from killcord_server.flags import read_text

_DAY = 86400


@dataclass(frozen=True, kw_only=True)
class Limits:
    """docs/http-api.md and docs/cancellation.md state them."""

    send_seconds: Annotated[
        float, Meta(ge=0.1, le=_DAY, description="A client that takes nothing for this long is dropped.")
    ] = 30.0
    # Within the 10 that container runtimes allow by default.
    drain_seconds: Annotated[float, Meta(ge=0, le=_DAY, description="SIGTERM's wait for open requests.")] = (
        8.0
    )
    max_connections: Annotated[int, Meta(ge=1, description="Open connections; the next gets 503.")] = 2048
    idle_unload_seconds: Annotated[
        float | None,
        Meta(ge=0.01, description="Unload a model that has been unused this long. Default: never."),
    ] = None
    body_bytes: int = 16 * 2**20
    uploading_bytes: int = 512 * 2**20  # of all open requests' bodies, and input that is yet to be parsed
    upload_seconds: float = 60.0
    upload_pause_seconds: float = 10.0
    idle_seconds: float = 60.0  # between requests, and for a request's headers
    keep_alive_seconds: float = 3.0  # of silence in a stream
    unload_seconds: float = 10.0


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: Annotated[str, Meta(description="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="0 picks a free one.")] = 8080
    api_key: Annotated[list[str] | None, Meta(description="A key that clients must send. Repeatable.")] = None
    api_key_file: Annotated[Path | None, Meta(description="A file with a key on each line.")] = None
    operator_key: Annotated[
        list[str] | None, Meta(description="A key that may also unload models and cancel any request.")
    ] = None
    operator_key_file: Annotated[Path | None, Meta(description="A file with such a key on each line.")] = None
    no_api_key: Annotated[bool, Meta(description="Listen beyond loopback with no key.")] = False
    allow_host: Annotated[
        list[str] | None, Meta(description="A domain by which a server with no key may be reached.")
    ] = None
    allow_origin: Annotated[
        list[str] | None, Meta(description="An origin whose web pages may use the server, or *.")
    ] = None
    tls_cert: Annotated[Path | None, Meta(description="A PEM certificate chain.")] = None
    tls_key: Annotated[Path | None, Meta(description="Its key, if in another file.")] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Meta(description="debug adds llama.cpp's own log.")
    ] = "info"

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise KillcordError("--tls-key needs --tls-cert")


def read_keys(kind: str, given: list[str] | None, file: Path | None) -> list[str]:
    lines = read_text(file).splitlines() if file else []
    keys = [key.strip() for key in (*(given or ()), *(re.sub(r"(^|\s)#.*", "", line) for line in lines))]
    keys = [key for key in keys if key]
    if (given or file or f"KILLCORD_{kind.upper()}_KEY" in os.environ) and not keys:
        raise KillcordError(f"the {kind} key is empty")  # A server meant to have one must not start open.
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise KillcordError(f"an {kind} key has characters that no HTTP header can carry")
    return keys
