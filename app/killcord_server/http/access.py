"""Who may use the server: API keys, and the checks that keep foreign web pages out."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from quart import Request, Response
from werkzeug.exceptions import Forbidden, Unauthorized

# Names that nobody can register, and so cannot be pointed at this machine by a stranger.
_PRIVATE_SUFFIXES = (".localhost", ".internal")


@dataclass(frozen=True, kw_only=True)
class Access:
    keys: Collection[str] = ()
    operator_keys: Collection[str] = ()
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    @property
    def all_keys(self) -> set[str]:
        return {*self.keys, *self.operator_keys}

    def is_operator(self, owner: str) -> bool:
        """Whether they may end requests that are not their own. With one key or none, all are."""
        return len(self.all_keys) <= 1 or owner in map(_digest, self.operator_keys)

    def owner(self, request: Request) -> str:
        """Who is asking, as a name that reveals nothing of the key. Raises if they may not."""
        self.check_origin(request)
        if not self.all_keys:
            self._check_host(request)
            return ""
        offered = [request.headers.get("x-api-key"), _key_in(request.headers.get("authorization", ""))]
        digests = [_digest(key) for key in offered if key]
        matches = [
            ours
            for ours in map(_digest, (*self.operator_keys, *self.keys))
            for theirs in digests
            if hmac.compare_digest(ours, theirs)
        ]
        if not matches:
            raise Unauthorized("the API key is not valid" if digests else "an API key is needed")
        return matches[0]

    def check_origin(self, request: Request) -> None:
        origin = request.headers.get("origin")
        if (
            origin is not None
            and not self._shares_with(origin)
            and origin.partition("://")[2] != _host(request)
        ):
            raise Forbidden("pages of this origin may not use the server; see --allow-origin")

    def add_cors_headers(self, request: Request, response: Response) -> None:
        if self.origins:
            response.vary.add("Origin")
        if (origin := request.headers.get("origin")) and self._shares_with(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Request-Id, Retry-After"
            if request.method == "OPTIONS":
                response.headers["Access-Control-Allow-Methods"] = "GET, POST"
                asked = request.headers.get("access-control-request-headers", "")
                response.headers["Access-Control-Allow-Headers"] = asked
                response.headers["Access-Control-Max-Age"] = "600"

    def _shares_with(self, origin: str) -> bool:
        return "*" in self.origins or origin in (allowed.rstrip("/") for allowed in self.origins)

    def _check_host(self, request: Request) -> None:
        """A page can reach us as its own origin by pointing its domain here. Then Host names that domain."""
        try:
            name = urlsplit("//" + _host(request)).hostname or ""
        except ValueError:
            raise Forbidden("the Host header is malformed") from None
        allowed = "*" in self.hosts or name in (host.lower().partition(":")[0] for host in self.hosts)
        if not (allowed or "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _is_address(name)):
            raise Forbidden("this host name is not allowed without an API key; see --allow-host")


def _host(request: Request) -> str:
    return request.headers.get("host", "")


def _key_in(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip()
    try:  # Basic is what a browser can send when it opens the status page.
        return base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""


def _digest(key: str) -> str:
    """Of equal length for all keys, so that comparing takes the same time whatever was offered."""
    return hashlib.sha256(key.encode()).hexdigest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
