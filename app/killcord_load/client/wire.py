"""Where a server is, a TCP connection to it with or without TLS, and the ways to end that."""

import socket
import ssl
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlsplit

import trio

from killcord import KillcordError
from killcord_load.client.errors import CutShort, RequestFailed, Unreachable

_DEFAULT_PORTS = {"http": 80, "https": 443}
CONNECT_SECONDS = 10
MAX_ANSWER_BYTES = 32 * 2**20

_LINGER_NOT_AT_ALL = struct.pack("ii", 1, 0)
_SMALL_BUFFER_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Address:
    """`root` is the path in front of `/v1`, for a server behind a proxy."""

    scheme: str
    host: str
    port: int
    root: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url)
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError as error:
            raise KillcordError(f"{url!r} is not a URL: {error}") from None
        if parts.username is not None or parts.query or parts.fragment:
            raise KillcordError(f"the URL of {host} must not have a user, a query or a fragment")
        if parts.scheme not in _DEFAULT_PORTS or not host or " " in host or not host.isprintable():
            raise KillcordError(f"{url!r} is not a URL such as http://127.0.0.1:8080")
        root = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        return cls(parts.scheme, host, _DEFAULT_PORTS[parts.scheme] if port is None else port, root)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.root}"


class Wire:
    def __init__(self, tcp: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self._tcp = tcp
        self._stream = stream
        self._received = 0

    async def send(self, data: bytes) -> None:
        await self._stream.send_all(data)

    async def receive(self) -> bytes:
        data = await self._stream.receive_some()
        self._received += len(data)
        if not self._received:
            raise CutShort("the server closed the connection without an answer")
        if self._received > MAX_ANSWER_BYTES:
            raise RequestFailed(f"the answer is longer than {MAX_ANSWER_BYTES} bytes")
        return bytes(data)

    async def send_fin(self) -> None:
        await self._tcp.send_eof()

    def close_with_reset(self) -> None:
        with suppress(OSError):  # some systems refuse options once the peer has gone
            self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NOT_AT_ALL)
        self._tcp.socket.close()

    def shrink_buffer(self) -> None:
        """So that the server notices sooner when nothing is read."""
        with suppress(OSError):
            self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_BUFFER_BYTES)

    async def discard_until_closed(self) -> None:
        with suppress(trio.BrokenResourceError):
            async for _ in self._tcp:
                pass


@asynccontextmanager
async def connect(address: Address, tls: ssl.SSLContext | None) -> AsyncIterator[Wire]:
    try:
        with trio.fail_after(CONNECT_SECONDS):
            tcp = await trio.open_tcp_stream(address.host, address.port)
    except (OSError, trio.TooSlowError):
        raise Unreachable(f"cannot connect to {address}") from None
    try:
        secured = tls and trio.SSLStream(tcp, tls, server_hostname=address.host, https_compatible=True)
        yield Wire(tcp, secured or tcp)
    except trio.BrokenResourceError as error:
        raise CutShort(f"the connection broke: {error.__cause__ or error}") from None
    finally:
        tcp.socket.close()
