"""A request that has been sent, and whose answer is read a step at a time."""

from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus

import trio
from trio_util import RepeatedEvent

from killcord_load.client.errors import (
    CutShort,
    ErrorReported,
    HttpError,
    RequestFailed,
    error_message,
    quoted,
)
from killcord_load.client.http import Http1, Http2
from killcord_load.client.values import Part, ReportedUsage


class ReceivedReply:
    """What has come, and when. It can be read while the reply runs, or after a hang-up."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.text = ""
        self.text_times: list[float] = []  # not a count of tokens: one part can hold several
        self.finished = False
        self.usage: ReportedUsage | None = None
        self.more_text = RepeatedEvent()

    def add(self, part: Part) -> None:
        self.finished |= part.finished
        if part.usage and self.usage and not part.usage.prompt_tokens:  # Anthropic tells the prompt's first
            self.usage = replace(self.usage, completion_tokens=part.usage.completion_tokens)
        else:
            self.usage = part.usage or self.usage
        if part.text:
            self.text += part.text
            self.text_times.append(trio.current_time())
            self.more_text.set()

    def reported_usage(self) -> ReportedUsage:
        if self.usage is None:
            raise RequestFailed("the reply has no usage, so its tokens cannot be counted")
        return self.usage


class EventSplitter:
    """Bytes in, the data of server-sent events out."""

    def __init__(self) -> None:
        self._unfinished_line = bytearray()
        self._data: list[bytes] = []

    def feed(self, received: bytes) -> list[bytes]:
        self._unfinished_line += received
        if b"\n" not in received:
            return []
        *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(bytes(line[5:].strip()))
            elif not line.strip() and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events


class SentRequest:
    def __init__(
        self,
        connection: Http1 | Http2,
        read_part: Callable[[bytes], Part],
        heard: ReceivedReply,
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
            raise HttpError(head.status, self._without_key(error_message(await self._rest())))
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
