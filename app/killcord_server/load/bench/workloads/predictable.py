"""Workloads whose replies can be foreseen, from the prompt or from a schema."""

import difflib
import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from killcord_server.load.bench.subject import CheckFailed
from killcord_server.load.bench.workloads.stage import Sample, Stage
from killcord_server.load.client.values import Ask
from killcord_server.load.text import grammar

_COPY_TOKENS = 220
_PASSAGE_TOKENS = 320
_CUE_SHARE = 0.15  # of the passage, said again to set the model copying
_LEAST_COPIED = 0.8

_SCHEMA_KEYS = 12
_SCHEMA_REPLIES = 3
_SCHEMA_MAX_TOKENS = 1500  # room for a tokenizer with a token for each byte
_KEY = "<judgment>_<idea>_of_the_<trait>_<person>_<near>_the_<adjective>_<place>"
_CHOICES = 4


async def copy(stage: Stage) -> Sample:
    passage = " ".join(stage.writer.prose(_PASSAGE_TOKENS).split())
    cut = passage.index(" ", round(len(passage) * _CUE_SHARE))
    ask = Ask(f"Text:\n{passage}\n\nThe same text again:\n{passage[:cut]}", _COPY_TOKENS, temperature=0)
    # The prompt is longer than the reply. Sent once before, it stays out of the time for copying.
    await stage.subject.reply(replace(ask, max_tokens=1))
    reply = await stage.subject.reply(ask)
    copied = _share_copied(reply.text, passage[cut:])
    if copied < _LEAST_COPIED:
        raise CheckFailed(f"the model copied only {copied:.0%} of its reply from the prompt")
    return Sample(reply.usage.completion_tokens / reply.seconds, {"share_copied": copied})


async def schema(stage: Stage) -> Sample:
    allowed = _draw_fields(stage)
    record = {
        "type": "object",
        "properties": {key: {"type": "string", "enum": values} for key, values in allowed.items()},
        "required": list(allowed),
        "additionalProperties": False,
    }
    asks = [stage.writer.short_ask(_SCHEMA_MAX_TOKENS) for _ in range(_SCHEMA_REPLIES)]
    replies = [await stage.subject.reply(replace(ask, schema=record)) for ask in asks]
    for reply in replies:
        _check_record(reply.text, allowed)
    tokens = statistics.fmean(reply.usage.completion_tokens for reply in replies)
    return Sample(statistics.fmean(reply.seconds for reply in replies), {"tokens_per_reply": tokens})


def _share_copied(text: str, source: str) -> float:
    said = text.split()[: len(source)]  # matching is quadratic, and the text is the server's to choose
    matcher = difflib.SequenceMatcher(None, said, source.split(), autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks()) / max(1, len(said))


def _draw_fields(stage: Stage) -> dict[str, list[str]]:
    """Values come from short lists, so that a reply's length does not depend on the model's mood."""
    chance = stage.writer.chance
    fields: dict[str, list[str]] = {}
    while len(fields) < _SCHEMA_KEYS:
        values = {grammar.phrase("<thing>", chance) for _ in range(_CHOICES)}
        fields[grammar.phrase(_KEY, chance)] = sorted(values)
    return fields


def _check_record(text: str, allowed: Mapping[str, list[str]]) -> None:
    try:
        record = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise CheckFailed("the reply is not a JSON object") from None
    if record.keys() != allowed.keys() or any(value not in allowed[key] for key, value in record.items()):
        raise CheckFailed("the reply does not match the schema")
