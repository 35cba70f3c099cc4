"""One HTTP/1.1 request on a connection of its own, so that closing that is a hang-up."""

import h11

from killcord_load.client.errors import CutShort, RequestFailed, quoted
from killcord_load.client.values import Head, Request
from killcord_load.client.wire import Wire


class Http1:
    """Sending, the head and the body are separate steps: a caller may stop after any of them."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._protocol = h11.Connection(h11.CLIENT)

    async def send(self, request: Request) -> None:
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
