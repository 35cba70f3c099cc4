"""A client that sends a request and gives up on it, for the storm and the benchmark alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

import trio

from killcord_load.client.client import Client
from killcord_load.client.http import Http2
from killcord_load.client.receiving import ReceivedReply, SentRequest
from killcord_load.client.values import Query

Way = Literal["fin", "rst", "half-close", "h2-reset", "stop-reading"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Leaver:
    """Its patience runs from the request, or with `waits_for_text` from the first text."""

    query: Query
    streamed: bool
    patience_seconds: float
    waits_for_text: bool = False
    uploaded_share: float = 1.0
    way: Way = "fin"
    hold_seconds: float = 0.0  # for the ways that leave the socket open


def arrival_seconds(index: int, rate: float, rng: Random) -> float:
    """A steady rate, with a jitter so as not to beat with a server's polls."""
    return (index + rng.random()) / rate


async def come_and_go(
    client: Client,
    leaver: Leaver,
    on_gone: Callable[[ReceivedReply], None] = lambda heard: None,
    deadline: float = math.inf,
) -> None:
    """`on_gone` is called at the hang-up, which is by the deadline, or when the reply turns out whole."""
    request = replace(client.request_for(leaver.query, leaver.streamed), share=leaver.uploaded_share)
    async with client.send(request, http2=leaver.way == "h2-reset") as sent:
        wire = sent.connection.wire
        if leaver.way == "stop-reading":
            wire.shrink_buffer()
        await _listen(sent, leaver, deadline)
        if not sent.heard.finished:
            await _hang_up(sent, leaver, deadline)
        on_gone(sent.heard)
        if leaver.way in ("half-close", "h2-reset") and not sent.heard.finished:
            # Closing at once would let a server pass that sees only the close.
            with trio.move_on_after(leaver.hold_seconds):
                await wire.discard_until_closed()


async def _listen(sent: SentRequest, leaver: Leaver, deadline: float) -> None:
    with trio.move_on_at(deadline):
        while leaver.waits_for_text and not sent.heard.text:
            if not await sent.hear_more(leaver.streamed):
                return
        with trio.move_on_after(leaver.patience_seconds):
            while await sent.hear_more(leaver.streamed):
                pass


async def _hang_up(sent: SentRequest, leaver: Leaver, deadline: float) -> None:
    connection = sent.connection
    if isinstance(connection, Http2):
        await connection.reset()
    elif leaver.way == "rst":
        connection.wire.close_with_reset()
    elif leaver.way == "stop-reading":
        await trio.sleep_until(min(deadline, trio.current_time() + leaver.hold_seconds))
    else:
        await connection.wire.send_fin()  # a close alone would send a reset if data were unread
