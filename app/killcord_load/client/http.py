"""One HTTP/1.1 or HTTP/2 request on a connection of its own, so that closing that is a hang-up."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import h2.connection
import h2.errors
import h2.events
import h2.exceptions
import h11

from killcord_load.client.errors import CutShort, RequestFailed, quoted
from killcord_load.client.wire import Address, Wire

_STREAM = 1


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """Only `share` of the body is sent."""

    address: Address
    method: str
    target: str
    headers: Sequence[tuple[str, str]] = field(repr=False)
    body: bytes = b""
    share: float = 1.0

    @property
    def upload(self) -> bytes:
        return self.body[: int(len(self.body) * self.share)]

    @property
    def whole(self) -> bool:
        return self.share == 1


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: Sequence[tuple[bytes, bytes]]


class Http1:
    """Sending, the head and the body are separate steps: a caller may stop after any of them."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._protocol = h11.Connection(h11.CLIENT)

    async def send(self, request: HttpRequest) -> None:
        headers = [("Host", request.address.authority), *request.headers]
        head = h11.Request(method=request.method, target=request.target, headers=headers)
        events = [head, h11.Data(request.upload), *([h11.EndOfMessage()] if request.whole else [])]
        await self.wire.send(b"".join(self._protocol.send(event) or b"" for event in events))

    async def head(self) -> Head:
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        return Head(event.status_code, event.headers)

    async def receive(self) -> bytes:
        """The next part of the body, and nothing at its end."""
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def _next_event(self) -> object:
        try:
            while (event := self._protocol.next_event()) is h11.NEED_DATA:
                self._protocol.receive_data(await self.wire.receive())
        except h11.RemoteProtocolError as error:
            _, closed = self._protocol.trailing_data
            kind = CutShort if closed else RequestFailed
            raise kind(f"the answer is not whole HTTP: {quoted(str(error))}") from None
        return event


class Http2:
    """In cleartext, it takes prior knowledge."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._protocol = h2.connection.H2Connection()
        self._head: Head | None = None
        self._parts = deque[bytes]()  # of one read: the next waits until they are taken
        self._ended = False
        self._broken = False

    async def send(self, request: HttpRequest) -> None:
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
