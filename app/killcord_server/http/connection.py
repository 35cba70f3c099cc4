"""One TCP connection, as one cancel scope around all of its requests.

This stands in for hypercorn's `TCPServer`, which stops reading while bytes wait behind an unanswered
request and so misses the hang-up. Here one task does nothing but read, on every operating system.
"""

import logging
import math
import ssl
from contextlib import suppress
from typing import Any

import msgspec
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import AppWrapper, ConnectionState
from hypercorn.utils import parse_socket_addr

from killcord_server.http.protocols import HTTP1, HTTP2
from killcord_server.http.uploads import Share, UploadBudget
from killcord_server.settings import Limits

logger = logging.getLogger("killcord.http")

# Closing with input unread sends a reset, which can destroy an early answer such as 413 on its way.
_LINGER_SECONDS = 5.0
_TURN_AWAY_SECONDS = 0.5
_PARSE_BYTES = 2**16  # at a time, so that others get their turn and the rest stays where it is counted
_CATCH_UP_SECONDS = 0.02


async def turn_away(stream: trio.SocketStream, limit: int, *, speaks: bool) -> None:
    """With no request read, since its path, protocol and TLS are what the limit saves."""
    error = {
        "type": "overloaded_error",
        "code": "too_many_connections",
        "message": f"all {limit} connections are in use",
    }
    body = msgspec.json.encode({"type": "error", "error": error})
    head = b"HTTP/1.1 503 \r\nContent-Type: application/json\r\nRetry-After: 1\r\nConnection: close\r\n"
    with trio.move_on_after(_TURN_AWAY_SECONDS if speaks else 0), suppress(trio.BrokenResourceError):
        await stream.send_all(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        await stream.send_eof()
        async for _ in stream:
            pass


class Connection:
    def __init__(
        self,
        stream: trio.SocketStream,
        tls: ssl.SSLContext | None,
        app: AppWrapper,
        config: Config,
        context: WorkerContext,
        limits: Limits,
        budget: UploadBudget,
    ) -> None:
        self._tcp = stream
        self._stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True) if tls else stream
        self._app = app
        self._config = config
        self._context = context
        self._limits = limits
        self._scope = trio.CancelScope()
        self._sending = trio.StrictFIFOLock()
        self._unparsed = bytearray()
        self._share = Share(budget)
        self._arrived = trio.lowlevel.ParkingLot()
        self._ignoring_input = False
        self._closing = False
        self._linger_until = -math.inf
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

    def close_if_idle(self, for_seconds: float = 0) -> bool:
        latest = trio.current_time() + self._limits.idle_seconds - for_seconds
        idle = self._scope.deadline <= latest and not self._scope.cancel_called
        if idle:
            self._scope.cancel()
        return idle

    async def _read(self) -> None:
        try:
            with suppress(trio.BrokenResourceError):
                async for data in self._stream:
                    if self._closing:
                        self._linger()
                    elif not self._ignoring_input:
                        await self._keep(data)
        finally:
            self._ignore_input()
            self._scope.cancel()
            await trio.aclose_forcefully(self._stream)

    async def _keep(self, data: bytes | bytearray) -> None:
        self._unparsed += data
        self._share.resize(len(self._unparsed))
        self._arrived.unpark_all()
        while self._holds_too_much():
            if isinstance(self._protocol, HTTP1) and self._protocol.close_after_answer():
                self._ignore_input()  # A client that pipelines sends again what got no answer.
            else:
                await trio.sleep(_CATCH_UP_SECONDS)

    def _holds_too_much(self) -> bool:
        """This input needs no key, so it never gets the half of the budget that goes last."""
        size, limits = len(self._unparsed), self._limits
        return size > 2 * _PARSE_BYTES and (
            size > 2 * limits.body_bytes or not self._share.leaves_free(limits.uploading_bytes // 2)
        )

    def _ignore_input(self) -> None:
        self._ignoring_input = True
        self._unparsed.clear()
        self._share.resize(0)

    def _linger(self) -> None:
        """For as long as an upload goes on, since many clients read only once they have sent all."""
        self._scope.deadline = min(trio.current_time() + _LINGER_SECONDS, self._linger_until)

    async def _parse(self, tasks: TaskGroup) -> None:
        socket = self._tcp.socket
        ends = [parse_socket_addr(socket.family, end) for end in (socket.getpeername(), socket.getsockname())]
        shared: Any = (
            self._app,
            self._config,
            self._context,
            tasks,
            ConnectionState({}),
            self._stream is not self._tcp,
            *ends,
            self._send,
        )
        self._protocol = HTTP1(*shared)  # until HTTP/2's preface comes, as it does after ALPN too
        while True:
            while not self._unparsed:
                await self._arrived.park()
            data = bytes(self._unparsed[:_PARSE_BYTES])
            del self._unparsed[:_PARSE_BYTES]
            self._share.resize(len(self._unparsed))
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
            self._ignore_input()
            self._linger_until = trio.current_time() + max(_LINGER_SECONDS, self._limits.upload_seconds)
            self._linger()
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
                await (self._tcp.send_eof() if data is None else self._stream.send_all(data))
            return
        self._scope.cancel()

    def _set_idle(self, idle: bool) -> None:
        if not self._closing:
            self._scope.relative_deadline = self._limits.idle_seconds if idle else math.inf
