"""hypercorn's protocol classes, mended where one request could harm its connection's others."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote_from_bytes

import h2.errors
import h2.events
import h2.exceptions
import h11
import trio
from hypercorn.events import Updated
from hypercorn.protocol.events import Body, Event, Response
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.protocol.h11 import H11Protocol

_PRINTABLE = bytes(range(0x21, 0x7F))
_READ_AS_ASCII = (b":method", b":path")


class _LenientConnection(h11.Connection):
    def close_after_answer(self) -> None:
        """h11 then adds `Connection: close`, unless the answer's headers have left."""
        self._cstate.process_keep_alive_disabled()

    def _extract_next_receive_event(self) -> Any:
        if self.their_state is h11.MUST_CLOSE and self._receive_buffer:
            return h11.PAUSED  # What follows the last request is no reason to fail it.
        if self.their_state is h11.IDLE:
            # RFC 9112 section 2.2 asks to skip blank lines here: some clients end a body with one.
            unread = self.trailing_data[0]
            self._receive_buffer.maybe_extract_at_most(len(unread) - len(unread.lstrip(b"\r\n")))
        return super()._extract_next_receive_event()


class HTTP1(H11Protocol):
    connection: _LenientConnection

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.connection = _LenientConnection(h11.SERVER, self.config.h11_max_incomplete_size)

    def close_after_answer(self) -> bool:
        """Makes the open request the last one, if all of it has arrived."""
        arrived = self.connection.their_state not in (h11.IDLE, h11.SEND_BODY)
        if arrived:
            self.connection.close_after_answer()
        return arrived

    async def stream_send(self, event: Event) -> None:
        # Cancelled while it sends headers, hypercorn would go on to send those of a 500.
        await trio.lowlevel.checkpoint_if_cancelled()
        early = self.connection.their_state is h11.SEND_BODY
        if isinstance(event, Response) and (early or self.context.terminated.is_set()):
            self.connection.close_after_answer()  # as hypercorn would, but without saying so
        await super().stream_send(event)

    async def _create_stream(self, request: h11.Request) -> None:
        """There are no WebSockets here, so a request to upgrade is a request like any other."""
        if any(name == b"upgrade" for name, _ in request.headers):
            headers = [(name, value) for name, value in request.headers if name != b"upgrade"]
            request = h11.Request(
                method=request.method,
                target=request.target,
                headers=headers,
                http_version=request.http_version,
            )
        await super()._create_stream(request)


class HTTP2(H2Protocol):
    def __init__(self, *arguments: Any, send_seconds: float) -> None:
        super().__init__(*arguments)
        self._send_seconds = send_seconds

    async def initiate(
        self, headers: list[tuple[bytes, bytes]] | None = None, settings: bytes | None = None
    ) -> None:
        await super().initiate(headers, settings)
        await self._report_idleness()

    async def stream_send(self, event: Event) -> None:
        """Waits until the data has left, where hypercorn would buffer for a closed window without bound."""
        if not isinstance(event, Body):
            await super().stream_send(event)
            return
        with trio.move_on_after(self._send_seconds) as deadline:
            await super().stream_send(event)
            if buffer := self.stream_buffers.get(event.stream_id):
                await buffer.drain()
        if deadline.cancelled_caught:
            await self._close_stream(event.stream_id)

    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        for event in events:
            if isinstance(event, h2.events.DataReceived) and event.stream_id not in self.streams:
                # The request was answered before all of its body had come.
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.RequestReceived) and (b":method", b"CONNECT") in event.headers:
                self._reset(event.stream_id)
            else:
                await super()._handle_events([event])
        await self._flush()
        await trio.lowlevel.checkpoint()  # Many kinds of frame pass without one.

    async def _create_stream(self, request: h2.events.RequestReceived) -> None:
        request.headers = [
            (name, quote_from_bytes(value, _PRINTABLE).encode() if name in _READ_AS_ASCII else value)
            for name, value in request.headers
        ]
        await super()._create_stream(request)

    async def _close_stream(self, stream_id: int) -> None:
        """Also ends a stream that is cut short, which hypercorn would keep for the connection's life."""
        buffer = self.stream_buffers.get(stream_id)
        if buffer and not buffer.complete:
            self._reset(stream_id)
            await buffer.close()
            self.priority.unblock(stream_id)
            await self.has_data.set()
            await self._flush()
        await super()._close_stream(stream_id)
        await self._report_idleness()

    async def _flush(self) -> None:
        # Frames of all streams go out together, so one stream's cancellation must not cut a write short.
        # The write has its own deadline, and ends when the socket is closed.
        with trio.CancelScope(shield=True):
            await super()._flush()

    def _reset(self, stream_id: int) -> None:
        with suppress(h2.exceptions.ProtocolError):  # the client has reset it first
            self.connection.reset_stream(stream_id, h2.errors.ErrorCodes.CANCEL)

    async def _report_idleness(self) -> None:
        await self.send(Updated(idle=self.idle))
