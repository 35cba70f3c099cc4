"""One note after another turned into JSON, with the form given only by the system prompt."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from killcord_load.bench.measuring import BenchServer, CheckFailed, Measurement, TimedReply, TrialSetup
from killcord_load.bench.workloads.reuse import prompt_account
from killcord_load.client.values import ChatMessage, Query
from killcord_load.text.records import ExtractionForm, Note, draw_form

_NOTES = 20
_LEAST_FILLED = 16  # a small model slips now and then
_MAX_TOKENS = 300  # room for a tokenizer with a token for each byte
_CODE_FENCE = re.compile(r"^```\w*|```$")


async def extract(setup: TrialSetup) -> Measurement:
    server, rng = setup.server, setup.writer.rng
    form = draw_form(rng)
    notes = [form.draw_note(rng) for _ in range(_NOTES)]
    chats = [[ChatMessage("system", form.instructions), ChatMessage("user", note.text)] for note in notes]
    replies = [
        await server.reply(Query(chat, _MAX_TOKENS, seed=None, temperature=0, may_end=True)) for chat in chats
    ]
    filled = sum(_fills(form, note, reply.text) for note, reply in zip(notes, replies, strict=True))
    if filled < _LEAST_FILLED:
        raise CheckFailed(f"only {filled} of {_NOTES} replies are the JSON that was asked for")
    _check_fresh(server, notes, replies)
    details = {
        "reply_tokens": sum(reply.usage.completion_tokens for reply in replies),
        "forms_filled": filled,
    }
    return Measurement(sum(reply.seconds for reply in replies), prompt_account(replies) | details)


def _fills(form: ExtractionForm, note: Note, text: str) -> bool:
    try:
        record = msgspec.json.decode(_CODE_FENCE.sub("", text.strip()), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return False
    return record.keys() >= set(form.keys) and note.identifier in str(record[form.keys[0]])


def _check_fresh(server: BenchServer, notes: Sequence[Note], replies: Sequence[TimedReply]) -> None:
    """The system prompt may be cached, but not the notes."""
    for note, reply in zip(notes, replies, strict=True):
        computed = reply.usage.prompt_tokens - (reply.usage.cached_tokens or 0)
        if computed < len(note.text) / server.scale.characters_per_token / 2:
            raise CheckFailed("a note was cached already; use another seed")
