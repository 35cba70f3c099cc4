"""Serves models on listening sockets until told to stop."""

import logging
import math
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from killcord import Engine, KillcordError, Observer
from killcord_server.hosting import HostedModel, Models
from killcord_server.http.access import Access
from killcord_server.http.connection import Connection, turn_away
from killcord_server.http.routes import build_app
from killcord_server.http.service import Service
from killcord_server.http.uploads import UploadBudget
from killcord_server.monitor.metrics import Metrics
from killcord_server.settings import Limits


async def listen(host: str, port: int, limits: Limits) -> list[trio.SocketListener]:
    """Connections inherit options by which they notice a peer that has vanished."""
    probe_every = min(max(1, math.floor(limits.send_seconds / 6)), 3600)
    options = {
        "TCP_KEEPIDLE": probe_every,
        "TCP_KEEPALIVE": probe_every,  # macOS's name for the one above
        "TCP_KEEPINTVL": probe_every,
        "TCP_KEEPCNT": 5,
        "TCP_USER_TIMEOUT": math.ceil(1000 * limits.send_seconds),
    }
    listeners = await trio.open_tcp_listeners(port, host=host)  # with the system's largest backlog
    for listener in listeners:
        listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                listener.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listeners


def url_of(listener: trio.SocketListener, *, secure: bool = False) -> str:
    host, port = listener.socket.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


_IDLE_SECONDS = 1.0  # before that, a connection may have a request that is yet to be read
_FAREWELL_SECONDS = 1.0  # for open replies to send their error, once the engines have closed

Opener = Callable[[Observer], AbstractAsyncContextManager[Engine]]


@asynccontextmanager
async def open_service(
    openers: Iterable[tuple[str, Opener]],
    limits: Limits,
    dropped_lines: Callable[[], int] = lambda: 0,
) -> AsyncIterator[Service]:
    """Takes each model's name and a way to open its engine. None is loaded until it is used."""
    metrics = Metrics(dropped_lines)
    async with trio.open_nursery() as nursery:
        hosted = [
            HostedModel(name, partial(opener, metrics.observer(name)), nursery, limits)
            for name, opener in openers
        ]
        yield Service(Models(hosted), metrics, limits)
        nursery.cancel_scope.cancel()


async def serve(
    service: Service,
    listeners: list[trio.SocketListener],
    until: Callable[[], Awaitable[object]] = trio.sleep_forever,
    access: Access | None = None,
    tls: ssl.SSLContext | None = None,
) -> None:
    """When `until` returns, closes the engines, so that every open request is told why it ended."""
    budget = UploadBudget(service.limits.uploading_bytes)
    app = ASGIWrapper(build_app(service, access or Access(), budget))
    config = _hypercorn_config()
    context = WorkerContext(max_requests=None)
    connections: dict[Connection, None] = {}  # the oldest first

    async def handle(stream: trio.SocketStream) -> None:
        # Idle connections give way, or a client could keep everyone out by just opening some.
        full = len(connections) >= service.limits.max_connections
        if full and not any(connection.close_if_idle(_IDLE_SECONDS) for connection in connections):
            await turn_away(stream, service.limits.max_connections, speaks=tls is None)
            return
        connection = Connection(stream, tls, app, config, context, service.limits, budget)
        connections[connection] = None
        try:
            await connection.run()
        finally:
            del connections[connection]

    async with trio.open_nursery() as handlers:
        async with trio.open_nursery() as accepting:
            accepting.start_soon(partial(trio.serve_listeners, handle, listeners, handler_nursery=handlers))
            await until()
            accepting.cancel_scope.cancel()
        service.draining = True
        await context.terminated.set()
        for connection in connections:
            connection.close_if_idle()
        async with trio.open_nursery() as closing:
            for engine in service.models.engines():
                closing.start_soon(engine.aclose)
        handlers.cancel_scope.relative_deadline = _FAREWELL_SECONDS


async def drain(service: Service) -> None:
    """Turn health bad and refuse new work, and wait a bounded time for the open requests."""
    service.draining = True
    with trio.move_on_after(service.limits.drain_seconds):
        await service.busy.wait_value(False)


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext | None:
    config = Config()
    config.certfile, config.keyfile = str(certificate), str(key or certificate)
    try:
        return config.create_ssl_context()
    except OSError as error:
        raise KillcordError(f"cannot use the TLS certificate {certificate} and its key: {error}") from None


def _hypercorn_config() -> Config:
    config = Config()
    config.errorlog = logging.getLogger("killcord.http")
    config.include_server_header = False
    config.keep_alive_max_requests = sys.maxsize  # reaching it silences an HTTP/2 connection's live streams
    config.h11_max_incomplete_size = 2**16
    config.h2_max_concurrent_streams = 512
    return config
