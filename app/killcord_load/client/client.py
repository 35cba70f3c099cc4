"""Requests to one server. Nothing here waits for a limited time: the caller's scope does that."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, TypeVar

import msgspec

from killcord import KillcordError
from killcord_load.client import anthropic, openai, wire
from killcord_load.client.errors import read_json
from killcord_load.client.http import Http1, Http2, HttpRequest
from killcord_load.client.receiving import ReceivedReply, SentRequest
from killcord_load.client.values import Api, Query
from killcord_load.client.wire import Address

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
        self._tls = cache(self._new_tls)  # loading the certificates is slow

    async def ask(self, query: Query, *, streamed: bool, into: ReceivedReply | None = None) -> ReceivedReply:
        """To hang up, cancel it. `into` then keeps what had arrived."""
        async with self.send(self.request_for(query, streamed), into) as sent:
            while await sent.hear_more(streamed):
                pass
        return sent.heard

    async def fetch(self, path: str, body: object = None, *, http2: bool = False) -> bytes:
        async with self.send(self._request(path, body), http2=http2) as sent:
            return await sent.whole_body()

    async def fetch_json(self, path: str, shape: type[_Shape], body: object = None) -> _Shape:
        return read_json(await self.fetch(path, body), shape)

    def request_for(self, query: Query, streamed: bool) -> HttpRequest:
        extensions = query.extensions if self.sends_extensions else {}
        body = self._api.body_of(query, streamed) | extensions | self.fields
        return self._request(self._api.path_of(query), body)

    @asynccontextmanager
    async def send(
        self, request: HttpRequest, into: ReceivedReply | None = None, *, http2: bool = False
    ) -> AsyncIterator[SentRequest]:
        """Sends the request. Leaving the block closes its connection."""
        async with wire.connect(self.address, self._tls("h2" if http2 else "http/1.1")) as connected:
            connection = Http2(connected) if http2 else Http1(connected)
            await connection.send(request)
            yield SentRequest(connection, self._api.read_part, into or ReceivedReply(), self._api_key)

    def _request(self, path: str, body: object) -> HttpRequest:
        headers = {"user-agent": "killcord", **self._api.headers_of(self._api_key)}
        target = self.address.root + path
        if body is None:
            return HttpRequest(self.address, "GET", target, list(headers.items()))
        data = msgspec.json.encode(body)
        headers |= {"content-type": "application/json", "content-length": str(len(data))}
        return HttpRequest(self.address, "POST", target, list(headers.items()), data)

    def _new_tls(self, protocol: str) -> ssl.SSLContext | None:
        if self.address.scheme != "https":
            return None
        context = ssl.create_default_context()
        context.set_alpn_protocols([protocol])
        return context
