"""Workloads of speed: on any text, and on replies that can be foreseen from the prompt or from a schema.

A rate is tokens over the whole request's time, which chunking cannot flatter.
"""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from killcord_load.bench.measuring import CheckFailed, Measurement, TimedReply, TrialSetup
from killcord_load.client.values import Query
from killcord_load.text import grammar

_SINGLE_TOKENS = 200
_CROWD_SIZE = 16
_CROWD_TOKENS = 128
_PREFILL_TOKENS = 2000

_COPY_TOKENS = 220
_PASSAGE_TOKENS = 270
_CUE_WORDS = 16
_LEAST_COPIED = 0.85
_COPY_ATTEMPTS = 5  # a small model loses its place in some passages

_SCHEMA_KEYS = 12
_SCHEMA_REPLIES = 3
_SCHEMA_MAX_TOKENS = 1500  # room for a tokenizer with a token for each byte
_KEY = "<judgment>_<idea>_of_the_<trait>_<person>_<near>_the_<adjective>_<place>"
_CHOICES = 4


async def single(setup: TrialSetup) -> Measurement:
    reply = await setup.server.reply(setup.writer.short_query(_SINGLE_TOKENS))
    return Measurement(reply.usage.completion_tokens / reply.seconds)


async def crowd(setup: TrialSetup) -> Measurement:
    queries = [setup.writer.short_query(_CROWD_TOKENS) for _ in range(_CROWD_SIZE)]
    replies, seconds = await setup.server.replies_at_once(queries)
    return Measurement(sum(reply.usage.completion_tokens for reply in replies) / seconds)


async def prefill(setup: TrialSetup, tokens: int = _PREFILL_TOKENS) -> Measurement:
    # A reply of one token times that token even if it has no text to show.
    reply = await setup.server.reply(setup.writer.long_query(tokens, max_tokens=1))
    setup.server.check_cold(reply)
    return Measurement(reply.seconds, {"prompt_tokens_sent": reply.usage.prompt_tokens})


async def copy(setup: TrialSetup) -> Measurement:
    async def retell() -> tuple[TimedReply, str]:
        words = setup.writer.prose(_PASSAGE_TOKENS).split()
        # Having seen a passage twice, a model goes on with its third telling far more surely than after once.
        prompt = "\n\n".join(map(" ".join, (words, words, words[:_CUE_WORDS])))
        query = Query(prompt, _COPY_TOKENS, temperature=0)
        # The prompt is longer than the reply. Sent once before, it stays out of the time for copying.
        await setup.server.reply(replace(query, max_tokens=1))
        return await setup.server.reply(query), prompt

    return await copying_rate(retell, _LEAST_COPIED, "passages")


async def copying_rate(
    ask: Callable[[], Awaitable[tuple[TimedReply, str]]], least_copied: float, what: str
) -> Measurement:
    """`ask` gives a reply and the text that it should copy from, a new one each time."""
    for attempt in range(1, _COPY_ATTEMPTS + 1):
        reply, source = await ask()
        if (copied := _share_copied(reply.text, source)) >= least_copied:
            details = {"share_copied": copied, "passages_tried": attempt}
            return Measurement(reply.usage.completion_tokens / reply.seconds, details)
    raise CheckFailed(f"the model copied none of {_COPY_ATTEMPTS} {what}, and {copied:.0%} of the last")


async def schema(setup: TrialSetup) -> Measurement:
    allowed = _draw_fields(setup)
    record = {
        "type": "object",
        "properties": {key: {"type": "string", "enum": values} for key, values in allowed.items()},
        "required": list(allowed),
        "additionalProperties": False,
    }
    queries = [setup.writer.short_query(_SCHEMA_MAX_TOKENS) for _ in range(_SCHEMA_REPLIES)]
    replies = [await setup.server.reply(replace(query, schema=record)) for query in queries]
    for reply in replies:
        _check_record(reply.text, allowed)
    tokens = statistics.fmean(reply.usage.completion_tokens for reply in replies)
    return Measurement(statistics.fmean(reply.seconds for reply in replies), {"tokens_per_reply": tokens})


def _share_copied(text: str, source: str) -> float:
    said = _word_triples(text)
    return len(said & _word_triples(source)) / max(1, len(said))


def _word_triples(text: str) -> set[tuple[str, str, str]]:
    words = text.split()
    return set(zip(words, words[1:], words[2:], strict=False))


def _draw_fields(setup: TrialSetup) -> dict[str, list[str]]:
    """Values come from short lists, so that a reply's length does not depend on the model's mood."""
    rng = setup.writer.rng
    fields: dict[str, list[str]] = {}
    while len(fields) < _SCHEMA_KEYS:
        values = {grammar.phrase("<thing>", rng) for _ in range(_CHOICES)}
        fields[grammar.phrase(_KEY, rng)] = sorted(values)
    return fields


def _check_record(text: str, allowed: Mapping[str, list[str]]) -> None:
    try:
        record = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise CheckFailed("the reply is not a JSON object") from None
    if record.keys() != allowed.keys() or any(value not in allowed[key] for key, value in record.items()):
        raise CheckFailed("the reply does not match the schema")
