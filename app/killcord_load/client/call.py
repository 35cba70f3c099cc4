"""A request that has been sent, and whose answer is read a step at a time."""

from collections.abc import Callable
from http import HTTPStatus

from killcord_load.client.decoding import error_message
from killcord_load.client.errors import CutShort, ErrorReported, Refused, quoted
from killcord_load.client.http1 import Http1
from killcord_load.client.http2 import Http2
from killcord_load.client.sse import EventSplitter
from killcord_load.client.transcript import Transcript
from killcord_load.client.values import Part


class Call:
    def __init__(
        self,
        connection: Http1 | Http2,
        read_part: Callable[[bytes], Part],
        heard: Transcript,
        api_key: str | None,
    ) -> None:
        self.connection = connection
        self.heard = heard
        self._read_part = read_part
        self._api_key = api_key
        self._splitter = EventSplitter()
        self._accepted = False

    async def hear_more(self, streamed: bool) -> bool:
        """False once the reply is whole."""
        await self._accept()
        if not streamed:
            self._add(await self._rest())
        elif received := await self.connection.receive():
            for data in self._splitter.feed(received):
                self._add(data)
            return True
        if not self.heard.finished:
            raise CutShort("the reply ended without a finish reason")
        return False

    async def whole_body(self) -> bytes:
        await self._accept()
        return await self._rest()

    async def _accept(self) -> None:
        if self._accepted:
            return
        head = await self.connection.head()
        self.heard.status = head.status
        self.heard.headers = {
            name.decode("latin-1"): self._without_key(value.decode("latin-1")) for name, value in head.headers
        }
        if head.status != HTTPStatus.OK:
            raise Refused(head.status, self._without_key(error_message(await self._rest())))
        self._accepted = True

    async def _rest(self) -> bytes:
        body = bytearray()
        while part := await self.connection.receive():
            body += part
        return bytes(body)

    def _add(self, data: bytes) -> None:
        part = self._read_part(data)
        if part.error is not None:
            raise ErrorReported(f"the server reported an error: {quoted(self._without_key(part.error))}")
        self.heard.add(part)

    def _without_key(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        return text.replace(self._api_key, "[key]") if self._api_key else text
