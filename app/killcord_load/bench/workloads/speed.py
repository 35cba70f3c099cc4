"""Workloads of plain speed. A rate is tokens over the whole request's time, which chunking cannot flatter."""

from killcord_load.bench.workloads.stage import Sample, Stage

_SINGLE_TOKENS = 200
_CROWD_SIZE = 16
_CROWD_TOKENS = 128
_PREFILL_TOKENS = 2000


async def single(stage: Stage) -> Sample:
    reply = await stage.subject.reply(stage.writer.short_ask(_SINGLE_TOKENS))
    return Sample(reply.usage.completion_tokens / reply.seconds)


async def crowd(stage: Stage) -> Sample:
    asks = [stage.writer.short_ask(_CROWD_TOKENS) for _ in range(_CROWD_SIZE)]
    replies, seconds = await stage.subject.replies_at_once(asks)
    return Sample(sum(reply.usage.completion_tokens for reply in replies) / seconds)


async def prefill(stage: Stage) -> Sample:
    # A reply of one token times that token even if it has no text to show.
    reply = await stage.subject.reply(stage.writer.long_ask(_PREFILL_TOKENS, max_tokens=1))
    stage.subject.check_cold(reply)
    return Sample(reply.seconds, {"prompt_tokens_sent": reply.usage.prompt_tokens})
