"""Workloads that time one client while others get in its way."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import pairwise

import trio

from killcord_load.bench.subject import Subject
from killcord_load.bench.workloads.stage import Sample, Stage
from killcord_load.client.transcript import Transcript
from killcord_load.client.values import Ask

_STALL_PROMPT_TOKENS = 3000
_STALL_STREAM_TOKENS = 4000  # enough to outlast the prompt, after which the client hangs up
_PARTS_BEFORE_STALL = 5

_LEAVERS = 16
_LEAVER_REPLY_TOKENS = 1500
_LEAVER_PROMPT_TOKENS = 1400


async def stall(stage: Stage) -> Sample:
    subject = stage.subject
    long_ask = stage.writer.long_ask(_STALL_PROMPT_TOKENS, max_tokens=1)
    async with _held(subject, [stage.writer.short_ask(_STALL_STREAM_TOKENS)], streamed=True) as stream:
        for _ in range(_PARTS_BEFORE_STALL):
            await stream.next_text()
        last_before = len(stream.text_times) - 1
        reply = await subject.reply(long_ask)
        await stream.next_text()
    subject.check_cold(reply)
    gap = max(later - earlier for earlier, later in pairwise(stream.text_times[last_before:]))
    # A short gap is cheap for a server that neglects the prompt, so its time is shown too.
    return Sample(
        gap, {"long_prompt_seconds": reply.seconds, "prompt_tokens_sent": reply.usage.prompt_tokens}
    )


async def hangup(stage: Stage) -> Sample:
    subject, writer = stage.subject, stage.writer
    streamed, unstreamed = (
        [writer.short_ask(_LEAVER_REPLY_TOKENS) for _ in range(_LEAVERS)] for _ in range(2)
    )
    prefilling = [writer.long_ask(_LEAVER_PROMPT_TOKENS, _LEAVER_REPLY_TOKENS) for _ in range(_LEAVERS)]
    newcomers = [writer.short_ask(max_tokens=1) for _ in range(3)]
    waits = {}

    start = trio.current_time()
    async with _held(subject, streamed, streamed=True) as heard:
        await heard.next_text()
        await trio.sleep(writer.chance.uniform(*stage.pace.decode_seconds))
    patience = trio.current_time() - start
    waits["after_streams_seconds"] = (await subject.reply(newcomers.pop())).seconds
    await subject.quiet.wait()

    async with _held(subject, unstreamed, streamed=False):
        await trio.sleep(patience)  # these show no first token, so they stay as long as the streams did
    waits["after_unstreamed_seconds"] = (await subject.reply(newcomers.pop())).seconds
    await subject.quiet.wait()

    async with _held(subject, prefilling, streamed=True):
        await trio.sleep(writer.chance.uniform(*stage.pace.prefill_seconds))
    waits["after_prefill_seconds"] = (await subject.reply(newcomers.pop())).seconds
    return Sample(max(waits.values()), waits)


@asynccontextmanager
async def _held(subject: Subject, asks: Sequence[Ask], streamed: bool) -> AsyncIterator[Transcript]:
    """Clients that hang up together at the end of the block, and one transcript of what they all hear."""
    heard = Transcript()
    async with trio.open_nursery() as clients:
        for ask in asks:
            clients.start_soon(subject.hold, ask, streamed, heard)
        yield heard
        clients.cancel_scope.cancel()
