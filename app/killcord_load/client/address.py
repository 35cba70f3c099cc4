"""Where a server is."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlsplit

from killcord import KillcordError

_DEFAULT_PORTS = {"http": 80, "https": 443}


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
