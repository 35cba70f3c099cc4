"""Reads request bodies within the limits on pace and nesting."""

import re
from typing import cast

import numpy as np
import trio
from quart import Request
from werkzeug.exceptions import RequestTimeout

from killcord import InvalidRequest
from killcord_server.http.body import Body
from killcord_server.limits import Limits

_ALL_BUT_BRACKETS = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"?|[^\[\]{}"]++)++', re.DOTALL)


class Uploads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    async def read(self, request: Request) -> bytes:
        limits, body = self._limits, cast("Body", request.body)
        with trio.move_on_after(limits.upload_seconds) as upload:
            while (whole := body.take()) is None:
                with trio.move_on_after(limits.upload_pause_seconds) as pause:
                    await body.changed()
                if pause.cancelled_caught:
                    upload.cancel()
            return whole
        raise RequestTimeout(
            f"a body must arrive within {limits.upload_seconds:g} s, "
            f"with no pause of {limits.upload_pause_seconds:g} s"
        )


def check_nesting(body: bytes, limit: int) -> None:
    if body.count(b"[") + body.count(b"{") > limit:
        brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub(b"", body), np.uint8)
        steps = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
        if steps.cumsum(dtype=np.int32).max(initial=0) > limit:
            raise InvalidRequest(f"the body's JSON is nested more than {limit} deep")
