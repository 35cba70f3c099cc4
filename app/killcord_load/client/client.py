"""Requests to one server. Nothing here waits for a limited time: the caller's scope does that."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from killcord import KillcordError
from killcord_load.client import anthropic, openai, wire
from killcord_load.client.address import Address
from killcord_load.client.call import Call
from killcord_load.client.decoding import read_json
from killcord_load.client.http1 import Http1
from killcord_load.client.http2 import Http2
from killcord_load.client.transcript import Transcript
from killcord_load.client.values import Api, Ask, Request

_Shape = TypeVar("_Shape")


class Client:
    """`fields` go into the body of every request for a reply, over the client's own."""

    def __init__(
        self,
        address: Address,
        fields: Mapping[str, Any] | None = None,
        *,
        api: Api = "openai",
        api_key: str | None = None,
    ) -> None:
        if api_key and not all("!" <= letter <= "~" for letter in api_key):
            raise KillcordError("an API key must be printable ASCII without spaces")
        self.address = address
        self.fields = dict(fields or {})
        self.sends_extensions = True
        self._api = anthropic if api == "anthropic" else openai
        self._api_key = api_key

    async def ask(self, ask: Ask, *, streamed: bool, into: Transcript | None = None) -> Transcript:
        """To hang up, cancel it. `into` then keeps what had arrived."""
        async with self.call(self.request_for(ask, streamed), into) as call:
            while await call.hear_more(streamed):
                pass
        return call.heard

    async def fetch(self, path: str, body: object = None, *, http2: bool = False) -> bytes:
        async with self.call(self._request(path, body), http2=http2) as call:
            return await call.whole_body()

    async def fetch_json(self, path: str, shape: type[_Shape], body: object = None) -> _Shape:
        return read_json(await self.fetch(path, body), shape)

    def request_for(self, ask: Ask, streamed: bool) -> Request:
        extensions = ask.extensions if self.sends_extensions else {}
        body = self._api.body_of(ask, streamed) | extensions | self.fields
        return self._request(self._api.path_of(ask), body)

    @asynccontextmanager
    async def call(
        self, request: Request, into: Transcript | None = None, *, http2: bool = False
    ) -> AsyncIterator[Call]:
        """Sends the request. Leaving the block closes its connection."""
        async with wire.connect(self.address, self._http2_tls if http2 else self._http1_tls) as connected:
            connection = Http2(connected) if http2 else Http1(connected)
            await connection.send(request)
            yield Call(connection, self._api.read_part, into or Transcript(), self._api_key)

    def _request(self, path: str, body: object) -> Request:
        headers = {"user-agent": "killcord", **self._api.headers_of(self._api_key)}
        if body is None:
            return Request(self.address, path, list(headers.items()))
        data = msgspec.json.encode(body)
        headers |= {"content-type": "application/json", "content-length": str(len(data))}
        return Request(self.address, path, list(headers.items()), data)

    @cached_property
    def _http1_tls(self) -> ssl.SSLContext | None:
        return self._tls("http/1.1")

    @cached_property
    def _http2_tls(self) -> ssl.SSLContext | None:
        return self._tls("h2")

    def _tls(self, protocol: str) -> ssl.SSLContext | None:
        if self.address.scheme != "https":
            return None
        context = ssl.create_default_context()
        context.set_alpn_protocols([protocol])
        return context
