"""Reads request bodies within the limits on size, pace and nesting."""

import re

import numpy as np
import trio
from quart import Request
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout, ServiceUnavailable

from killcord import InvalidRequest
from killcord_server.limits import Limits

_SMALL = 2**18  # bodies below this size are not worth adding up
_ALL_BUT_BRACKETS = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"?|[^\[\]{}"]++)++', re.DOTALL)


class Uploads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._arriving: dict[object, bytearray] = {}

    async def read(self, request: Request) -> bytes:
        limits = self._limits
        too_large = RequestEntityTooLarge(f"the body is larger than {limits.body_bytes} bytes")
        if (request.content_length or 0) > limits.body_bytes:
            raise too_large
        body = self._arriving[key := object()] = bytearray()
        deadline = trio.current_time() + limits.upload_seconds
        try:
            with trio.move_on_at(min(deadline, trio.current_time() + limits.upload_pause_seconds)) as pace:
                async for data in request.body:
                    pace.deadline = min(deadline, trio.current_time() + limits.upload_pause_seconds)
                    body += data
                    if len(body) > limits.body_bytes:
                        raise too_large
                    if len(body) > _SMALL and sum(map(len, self._arriving.values())) > limits.uploading_bytes:
                        raise ServiceUnavailable("too many large bodies are arriving at once")
        except RequestEntityTooLarge:
            raise too_large from None
        finally:
            del self._arriving[key]
        if pace.cancelled_caught:
            raise RequestTimeout(
                f"a body must arrive within {limits.upload_seconds:g} s, "
                f"with no pause of {limits.upload_pause_seconds:g} s"
            )
        return bytes(body)


def check_nesting(body: bytes, limit: int) -> None:
    if body.count(b"[") + body.count(b"{") > limit:
        brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub(b"", body), np.uint8)
        steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
        if steps.cumsum(dtype=np.int32).max(initial=0) > limit:
            raise InvalidRequest(f"the body's JSON is nested more than {limit} deep")
