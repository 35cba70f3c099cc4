"""Serves an engine on listening sockets until told to stop."""

import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.worker_context import WorkerContext

from killcord import Engine
from killcord_server.http.connection import Connection
from killcord_server.http.routes import build_app
from killcord_server.limits import Limits

_FAREWELL_SECONDS = 1.0  # for open replies to send their error, once the engine has closed


async def serve(
    engine: Engine,
    listeners: list[trio.SocketListener],
    limits: Limits,
    until: Callable[[], Awaitable[object]] = trio.sleep_forever,
) -> None:
    """When `until` returns, closes the engine, so that every open request is told why it ended."""
    app = ASGIWrapper(build_app(engine, limits))
    config = _hypercorn_config()
    context = WorkerContext(max_requests=None)
    connections: set[Connection] = set()

    async def handle(stream: trio.SocketStream) -> None:
        connection = Connection(stream, app, config, context, limits)
        connections.add(connection)
        try:
            await connection.run()
        finally:
            connections.remove(connection)

    async with trio.open_nursery() as handlers:
        async with trio.open_nursery() as accepting:
            accepting.start_soon(partial(trio.serve_listeners, handle, listeners, handler_nursery=handlers))
            await until()
            accepting.cancel_scope.cancel()
        await context.terminated.set()
        for connection in connections:
            connection.close_if_idle()
        await engine.aclose()
        handlers.cancel_scope.relative_deadline = _FAREWELL_SECONDS


def _hypercorn_config() -> Config:
    config = Config()
    config.errorlog = logging.getLogger("killcord.http")
    config.include_server_header = False
    config.keep_alive_max_requests = sys.maxsize  # reaching it silences an HTTP/2 connection's live streams
    config.h11_max_incomplete_size = 2**16
    config.h2_max_concurrent_streams = 512
    return config
