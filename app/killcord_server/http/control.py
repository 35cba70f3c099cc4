"""A request's id and deadline: ways to end it for clients whose hang-up a proxy hides."""

import math
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import trio
from werkzeug.datastructures import Headers

from killcord import EmbeddingGroup, Group, InvalidRequest, ReplyCancelled

_USABLE_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_REPLY_PREFIX = re.compile(r"^(chatcmpl-|cmpl-|msg_|resp_)")


class RequestControl:
    def __init__(self, headers: Headers) -> None:
        given = headers.get("x-request-id", "")
        self.id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)
        self.owner = ""
        self.model = ""
        self.accepted: Group | EmbeddingGroup | None = None
        self._timeout = headers.get("x-request-timeout")
        self._arrived = trio.current_time()
        self._scope = trio.CancelScope()
        self.cause = ""

    def answers_to(self, name: str) -> bool:
        """The id in a reply's body has its API's prefix."""
        return self.id in (name, _REPLY_PREFIX.sub("", name))

    def stop(self, cause: str) -> None:
        self.cause = self.cause or cause
        self._scope.cancel()
        if self.accepted:
            self.accepted.cancel(cause)

    @contextmanager
    def stoppable(self, nursery: trio.Nursery) -> Iterator[None]:
        """For the view. Once it has returned a stream, `stop` reaches that through the group."""
        if self._timeout is not None:
            nursery.start_soon(self._stop_at, self._arrived + _seconds(self._timeout))
        with self._scope:
            yield
        if self._scope.cancelled_caught:
            raise ReplyCancelled(self.cause)

    async def _stop_at(self, deadline: float) -> None:
        # A task of its own, since the one that sends may be stuck on a client that does not read.
        await trio.sleep_until(deadline)
        self.stop("deadline")


def _seconds(header: str) -> float:
    try:
        seconds = float(header)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InvalidRequest("the X-Request-Timeout header must be a positive number of seconds")
    return seconds
