"""Requests to one server. Nothing here waits for a limited time: the caller's scope does that."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from killcord_server.load.client import http1, openai
from killcord_server.load.client.address import Address
from killcord_server.load.client.errors import Refused, RequestFailed
from killcord_server.load.client.sse import EventSplitter
from killcord_server.load.client.transcript import Transcript
from killcord_server.load.client.values import Ask

_Shape = TypeVar("_Shape")


class Client:
    """`fields` go into the body of every request for a reply, over the client's own."""

    def __init__(self, address: Address, fields: Mapping[str, Any] | None = None) -> None:
        self.address = address
        self.fields = dict(fields or {})
        self._tls = ssl.create_default_context() if address.scheme == "https" else None

    async def ask(self, ask: Ask, *, streamed: bool, into: Transcript | None = None) -> Transcript:
        """To hang up, cancel it. `into` then keeps what had arrived."""
        transcript = into or Transcript()
        body = openai.body_of(ask, streamed) | self.fields
        async with self._accepted(openai.path_of(ask), body) as connection:
            if streamed:
                splitter = EventSplitter()
                while received := await connection.receive():
                    for data in splitter.feed(received):
                        transcript.add(openai.read_part(data))
            else:
                transcript.add(openai.read_part(await connection.receive_all()))
        if not transcript.finished:
            raise RequestFailed("the reply ended without a finish reason")
        return transcript

    async def fetch(self, path: str, body: object = None) -> bytes:
        async with self._accepted(path, body) as connection:
            return await connection.receive_all()

    async def fetch_json(self, path: str, shape: type[_Shape], body: object = None) -> _Shape:
        return openai.read_json(await self.fetch(path, body), shape)

    @asynccontextmanager
    async def _accepted(self, path: str, body: object) -> AsyncIterator[http1.Connection]:
        async with http1.connect(self.address, self._tls) as connection:
            await connection.send(path, None if body is None else msgspec.json.encode(body))
            if (status := await connection.status()) != 200:
                raise Refused(status, openai.error_message(await connection.receive_all()))
            yield connection
