"""Workloads that time one client while others get in its way."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import pairwise

import trio

from killcord_load.bench.measuring import BenchServer, Measurement, TimedReply, TrialSetup
from killcord_load.client.receiving import ReceivedReply
from killcord_load.client.values import Query

_STALL_PROMPT_TOKENS = 3000
_STALL_STREAM_TOKENS = 4000  # enough to outlast the prompt, after which the client hangs up
_PARTS_BEFORE_STALL = 5

_LEAVERS = 16
_LEAVER_REPLY_TOKENS = 1500
_LEAVER_PROMPT_TOKENS = 1400


async def stall(setup: TrialSetup) -> Measurement:
    reply, gap = await _prompt_beside_stream(setup)
    # A short gap is cheap for a server that neglects the prompt, so its time is shown too.
    return Measurement(
        gap, {"long_prompt_seconds": reply.seconds, "prompt_tokens_sent": reply.usage.prompt_tokens}
    )


async def latecomer(setup: TrialSetup) -> Measurement:
    reply, gap = await _prompt_beside_stream(setup)
    return Measurement(
        reply.seconds, {"longest_gap_seconds": gap, "prompt_tokens_sent": reply.usage.prompt_tokens}
    )


async def _prompt_beside_stream(setup: TrialSetup) -> tuple[TimedReply, float]:
    """The long prompt's reply, and the stream's longest gap meanwhile."""
    server = setup.server
    long_query = setup.writer.long_query(_STALL_PROMPT_TOKENS, max_tokens=1)
    async with _held(server, [setup.writer.short_query(_STALL_STREAM_TOKENS)], streamed=True) as stream:
        for _ in range(_PARTS_BEFORE_STALL):
            await stream.more_text.wait()
        last_before = len(stream.text_times) - 1
        reply = await server.reply(long_query)
        await stream.more_text.wait()
    server.check_cold(reply)
    return reply, max(later - earlier for earlier, later in pairwise(stream.text_times[last_before:]))


async def hangup(setup: TrialSetup) -> Measurement:
    server, writer = setup.server, setup.writer
    streamed, unstreamed = (
        [writer.short_query(_LEAVER_REPLY_TOKENS) for _ in range(_LEAVERS)] for _ in range(2)
    )
    prefilling = [writer.long_query(_LEAVER_PROMPT_TOKENS, _LEAVER_REPLY_TOKENS) for _ in range(_LEAVERS)]
    newcomers = [writer.short_query(max_tokens=1) for _ in range(3)]
    waits = {}

    start = trio.current_time()
    async with _held(server, streamed, streamed=True) as heard:
        await heard.more_text.wait()
        await trio.sleep(writer.rng.uniform(*setup.timing.decode_seconds))
    patience = trio.current_time() - start
    waits["after_streams_seconds"] = (await server.reply(newcomers.pop())).seconds
    await server.quiet.wait()

    async with _held(server, unstreamed, streamed=False):
        await trio.sleep(patience)  # these show no first token, so they stay as long as the streams did
    waits["after_unstreamed_seconds"] = (await server.reply(newcomers.pop())).seconds
    await server.quiet.wait()

    async with _held(server, prefilling, streamed=True):
        await trio.sleep(writer.rng.uniform(*setup.timing.prefill_seconds))
    waits["after_prefill_seconds"] = (await server.reply(newcomers.pop())).seconds
    return Measurement(max(waits.values()), waits)


@asynccontextmanager
async def _held(
    server: BenchServer, queries: Sequence[Query], streamed: bool
) -> AsyncIterator[ReceivedReply]:
    """Clients that hang up together at the end of the block, and one record of what they all hear."""
    heard = ReceivedReply()
    async with trio.open_nursery() as clients:
        for query in queries:
            clients.start_soon(server.hold, query, streamed, heard)
        yield heard
        clients.cancel_scope.cancel()
