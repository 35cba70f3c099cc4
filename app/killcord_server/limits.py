"""The server's limits and deadlines. docs/http-api.md and docs/cancellation.md state them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int = 16 * 2**20
    uploading_bytes: int = 512 * 2**20  # of all open requests' bodies, and input that is yet to be parsed
    connections: int = 2048
    upload_seconds: float = 60.0
    upload_pause_seconds: float = 10.0
    send_seconds: float = 30.0  # for a client that reads nothing, or has vanished
    idle_seconds: float = 60.0  # between requests, and for a request's headers
    keep_alive_seconds: float = 3.0  # of silence in a stream
    drain_seconds: float = 8.0  # within the 10 that container runtimes allow by default
    unload_seconds: float = 10.0
