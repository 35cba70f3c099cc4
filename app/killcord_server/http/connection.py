"""One TCP connection, as one cancel scope around all of its requests.

This stands in for hypercorn's `TCPServer`, which stops reading while bytes wait behind an unanswered
request and so misses the hang-up. Here one task does nothing but read, on every operating system.
"""

import logging
import math
from contextlib import suppress
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import AppWrapper, ConnectionState
from hypercorn.utils import parse_socket_addr

from killcord_server.http.protocols import HTTP1, HTTP2
from killcord_server.limits import Limits

logger = logging.getLogger("killcord.http")

# Closing with input unread sends a reset, which can destroy an early answer such as 413 on its way.
_LINGER_SECONDS = 5.0


class Connection:
    def __init__(
        self,
        stream: trio.SocketStream,
        app: AppWrapper,
        config: Config,
        context: WorkerContext,
        limits: Limits,
    ) -> None:
        self._stream = stream
        self._app = app
        self._config = config
        self._context = context
        self._limits = limits
        self._scope = trio.CancelScope()
        self._sending = trio.StrictFIFOLock()
        self._unparsed = bytearray()
        self._arrived = trio.lowlevel.ParkingLot()
        self._closing = False
        self._protocol: HTTP1 | HTTP2

    async def run(self) -> None:
        """Never raises: what goes wrong on one connection ends only that one."""
        try:
            with self._scope:
                self._set_idle(True)
                async with TaskGroup() as tasks:
                    tasks.spawn(self._read)
                    await self._parse(tasks)
        except* OSError:
            pass  # The peer left before its address was read.
        except* Exception:
            logger.exception("A connection failed and was closed.")

    def close_if_idle(self) -> None:
        if self._scope.deadline < math.inf:
            self._scope.cancel()

    async def _read(self) -> None:
        try:
            with suppress(trio.BrokenResourceError):
                async for data in self._stream:
                    if not self._closing:
                        self._unparsed += data
                        self._arrived.unpark_all()
                    if len(self._unparsed) > 2 * self._limits.body_bytes:
                        break  # far more than one pipelined request
        finally:
            self._scope.cancel()
            await trio.aclose_forcefully(self._stream)

    async def _parse(self, tasks: TaskGroup) -> None:
        socket = self._stream.socket
        ends = [parse_socket_addr(socket.family, end) for end in (socket.getpeername(), socket.getsockname())]
        shared: Any = (
            self._app,
            self._config,
            self._context,
            tasks,
            ConnectionState({}),
            False,
            *ends,
            self._send,
        )
        self._protocol = HTTP1(*shared)
        while True:
            while not self._unparsed:
                await self._arrived.park()
            data = bytes(self._unparsed)
            self._unparsed.clear()
            try:
                await self._protocol.handle(RawData(data))
            except (H2ProtocolAssumedError, H2CProtocolRequiredError) as upgrade:
                self._protocol = HTTP2(*shared, send_seconds=self._limits.send_seconds)
                if isinstance(upgrade, H2CProtocolRequiredError):
                    await self._protocol.initiate(upgrade.headers, upgrade.settings)
                else:
                    await self._protocol.initiate()
                self._unparsed[:0] = upgrade.data

    async def _send(self, event: Event) -> None:
        if isinstance(event, RawData):
            await self._write(event.data)
        elif isinstance(event, Updated):
            self._set_idle(event.idle)
        elif isinstance(event, Closed) and not self._closing:
            self._closing = True
            self._unparsed.clear()
            self._scope.relative_deadline = _LINGER_SECONDS
            await self._protocol.handle(event)
            await self._write(None)

    async def _write(self, data: bytes | None) -> None:
        """`None` ends our side of the connection."""
        if data == b"":
            return
        with (
            trio.move_on_after(self._limits.send_seconds),
            suppress(trio.BrokenResourceError, trio.ClosedResourceError),
        ):
            async with self._sending:
                await (self._stream.send_eof() if data is None else self._stream.send_all(data))
            return
        self._scope.cancel()

    def _set_idle(self, idle: bool) -> None:
        if not self._closing:
            self._scope.relative_deadline = self._limits.idle_seconds if idle else math.inf
