"""One HTTP/1.1 request on a connection of its own, so that leaving its block is a hang-up."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import h11
import trio

from killcord_server.load.client.address import Address
from killcord_server.load.client.errors import RequestFailed, Unreachable, quoted

CONNECT_SECONDS = 10
MAX_ANSWER_BYTES = 32 * 2**20


class Connection:
    """Sending, the status and the body are separate steps: a caller may stop after any of them."""

    def __init__(self, address: Address, stream: trio.abc.Stream) -> None:
        self._address = address
        self._stream = stream
        self._protocol = h11.Connection(h11.CLIENT)
        self._received = 0

    async def send(self, path: str, body: bytes | None) -> None:
        """A POST of JSON, or a GET if there is no body."""
        headers = [("Host", self._address.authority), ("User-Agent", "killcord")]
        if body is not None:
            headers += [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        method = "GET" if body is None else "POST"
        head = h11.Request(method=method, target=self._address.root + path, headers=headers)
        events = [head, h11.Data(body or b""), h11.EndOfMessage()]
        await self._stream.send_all(b"".join(self._protocol.send(event) or b"" for event in events))

    async def status(self) -> int:
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        return event.status_code

    async def receive(self) -> bytes:
        """The next part of the body, and nothing at its end."""
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def receive_all(self) -> bytes:
        body = bytearray()
        while part := await self.receive():
            body += part
        return bytes(body)

    async def _next_event(self) -> object:
        while (event := self._protocol.next_event()) is h11.NEED_DATA:
            data = await self._stream.receive_some()
            self._received += len(data)
            if not self._received:
                raise RequestFailed("the server closed the connection without an answer")
            if self._received > MAX_ANSWER_BYTES:
                raise RequestFailed(f"the answer is longer than {MAX_ANSWER_BYTES} bytes")
            self._protocol.receive_data(bytes(data))
        return event


@asynccontextmanager
async def connect(address: Address, tls: ssl.SSLContext | None) -> AsyncIterator[Connection]:
    stream: trio.abc.Stream
    try:
        with trio.fail_after(CONNECT_SECONDS):
            stream = await trio.open_tcp_stream(address.host, address.port)
    except (OSError, trio.TooSlowError):
        raise Unreachable(f"cannot connect to {address}") from None
    if tls:
        stream = trio.SSLStream(stream, tls, server_hostname=address.host, https_compatible=True)
    try:
        yield Connection(address, stream)
    except trio.BrokenResourceError as error:
        raise RequestFailed(f"the connection broke: {error.__cause__ or error}") from None
    except h11.RemoteProtocolError as error:
        raise RequestFailed(f"the answer is not whole HTTP: {quoted(str(error))}") from None
    finally:
        await trio.aclose_forcefully(stream)
