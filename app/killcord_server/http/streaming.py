"""Replies that are sent as they are made: server-sent events, and JSON that may be large."""

from collections.abc import AsyncGenerator, Iterator

import trio
from quart import Response

from killcord import Group
from killcord_server.dialects.base import Encoder
from killcord_server.dialects.encoding import json_parts
from killcord_server.http.failures import reported

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_AT_ONCE = 2**16  # bytes, which take about a millisecond to make


def _some(parts: Iterator[bytes]) -> bytes:
    """Less than `_AT_ONCE` only at the end."""
    taken, size = [], 0
    for part in parts:
        taken.append(part)
        if (size := size + len(part)) >= _AT_ONCE:
            break
    return b"".join(taken)


def json_response(value: object, status: int = 200) -> Response:
    parts = json_parts(value)

    async def body(data: bytes) -> AsyncGenerator[bytes]:
        while data:
            yield data
            await trio.lowlevel.checkpoint()
            data = _some(parts)

    first, second = _some(parts), _some(parts)
    whole = len(second) < _AT_ONCE  # which then has a Content-Length
    return Response(
        first + second if whole else body(first + second), status, content_type="application/json"
    )


async def stream(group: Group, encoder: Encoder, keep_alive_seconds: float) -> Response:
    """Returns with the first output or keep-alive, so that an earlier failure gets its true status."""
    parts: Iterator[bytes] = iter(())

    async def next_data() -> bytes:
        nonlocal parts
        if data := _some(parts):
            await trio.lowlevel.checkpoint()
            return data
        with trio.move_on_after(keep_alive_seconds):
            while events := await group.receive():
                if data := _some(parts := encoder.events(events)):
                    return data
            return b""
        return _some(parts := encoder.keep_alive())

    # Holds no scope across a yield: the generation belongs to the request's resources.
    async def body(data: bytes) -> AsyncGenerator[bytes]:
        try:
            while data:
                yield data
                data = await next_data()
            ending = encoder.end()
        except Exception as error:
            ending = encoder.error(reported(error))
        while data := _some(ending):
            yield data
            await trio.lowlevel.checkpoint()

    return Response(
        body(await next_data()), content_type="text/event-stream; charset=utf-8", headers=_HEADERS
    )
