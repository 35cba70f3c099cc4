"""One HTTP/2 request on a connection of its own. In cleartext, that takes prior knowledge."""

from collections import deque

import h2.connection
import h2.errors
import h2.events
import h2.exceptions

from killcord_load.client.errors import CutShort, RequestFailed, quoted
from killcord_load.client.values import Head, Request
from killcord_load.client.wire import Wire

_STREAM = 1


class Http2:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._protocol = h2.connection.H2Connection()
        self._head: Head | None = None
        self._parts = deque[bytes]()  # of one read: the next waits until they are taken
        self._ended = False
        self._broken = False

    async def send(self, request: Request) -> None:
        protocol, rest = self._protocol, request.upload
        target = {
            ":method": request.method,
            ":scheme": request.address.scheme,
            ":authority": request.address.authority,
            ":path": request.target,
        }
        protocol.initiate_connection()
        protocol.send_headers(_STREAM, [*target.items(), *request.headers])
        while rest:
            if room := min(protocol.local_flow_control_window(_STREAM), protocol.max_outbound_frame_size):
                protocol.send_data(_STREAM, rest[:room])
                rest = rest[room:]
            else:
                await self._exchange()
                if self._head or self._broken:  # refused before the upload's end
                    return
        if request.whole:
            protocol.end_stream(_STREAM)
        await self._flush()

    async def head(self) -> Head:
        while self._head is None:
            await self._exchange()
        return self._head

    async def receive(self) -> bytes:
        """The next part of the body, and nothing at its end."""
        while not (self._parts or self._ended):
            await self._exchange()
        return self._parts.popleft() if self._parts else b""

    async def reset(self) -> None:
        try:
            self._protocol.reset_stream(_STREAM, h2.errors.ErrorCodes.CANCEL)
        except h2.exceptions.ProtocolError:
            raise CutShort("the server ended the HTTP/2 stream first") from None
        await self._flush()

    async def _flush(self) -> None:
        if data := self._protocol.data_to_send():
            await self.wire.send(data)

    async def _exchange(self) -> None:
        if self._broken:
            raise CutShort("the server ended the HTTP/2 stream before its answer")
        await self._flush()
        data = await self.wire.receive()
        self._broken = not data
        try:
            for event in self._protocol.receive_data(data):
                self._note(event)
        except (h2.exceptions.ProtocolError, ValueError) as error:
            raise RequestFailed(f"the answer is not HTTP/2: {quoted(str(error))}") from None

    def _note(self, event: h2.events.Event) -> None:
        match event:
            case h2.events.ResponseReceived():
                (_, status), *headers = [(bytes(name), bytes(value)) for name, value in event.headers]
                self._head = Head(int(status), headers)
            case h2.events.DataReceived():
                self._protocol.acknowledge_received_data(event.flow_controlled_length, _STREAM)
                if event.data:
                    self._parts.append(event.data)
            case h2.events.StreamEnded():
                self._ended = True
            case h2.events.StreamReset() | h2.events.ConnectionTerminated():
                self._broken = True
