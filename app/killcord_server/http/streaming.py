"""A reply as server-sent events."""

from collections.abc import AsyncGenerator

import trio
from quart import Response

from killcord import Group
from killcord_server.dialects.base import Encoder
from killcord_server.http.failures import reported

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def stream(group: Group, encoder: Encoder, keep_alive_seconds: float) -> Response:
    """Returns with the first output or keep-alive, so that an earlier failure gets its true status."""

    async def next_part() -> bytes | None:
        with trio.move_on_after(keep_alive_seconds):
            while events := await group.receive():
                if part := encoder.events(events):
                    return part
            return None
        return encoder.keep_alive()

    # Holds no scope across a yield: the generation belongs to the request's resources.
    async def body(part: bytes | None) -> AsyncGenerator[bytes]:
        try:
            while part is not None:
                yield part
                part = await next_part()
            yield encoder.end()
        except Exception as error:
            yield encoder.error(reported(error))

    return Response(
        body(await next_part()), content_type="text/event-stream; charset=utf-8", headers=_HEADERS
    )
