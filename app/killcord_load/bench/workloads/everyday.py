"""Work in which nobody hangs up, on real text and real code."""

import re
from collections.abc import Sequence
from dataclasses import replace

from killcord_load.bench.measuring import CheckFailed, Measurement, TimedReply, TrialSetup
from killcord_load.bench.restarting import restart_server
from killcord_load.bench.workloads import speed
from killcord_load.bench.workloads.agent_script import Chat, next_turn
from killcord_load.bench.workloads.reuse import prompt_account
from killcord_load.client.values import ChatMessage
from killcord_load.text.real import draw_function

_CHAT_QUESTIONS = 3
_CHAT_TOKENS = 128
_CHAT_TEMPERATURE = 0.3

_EDIT_TOKENS = 200  # fewer than the function has, so that the reply ends before the code does
_EDIT_TEMPERATURE = 0.2
_LEAST_KEPT = 0.7

_PROMPT_TOKENS = 700

_CONVERSATION_TOKENS = 2000
_TEAM_SIZE = 6
_TEAM_ROUNDS = 2
_TEAM_MESSAGE_TOKENS = 40
_TEAM_REPLY_TOKENS = 24
_RESTARTED_TOKENS = 3400
_DEEP_STREAMS = 4
_DEEP_TOKENS = 96

_PREDICTABLE_TOKENS = 400
_WORD_IDS = range(2000, 4000)  # past the markers and single bytes that vocabularies start with


async def chat(setup: TrialSetup) -> Measurement:
    queries = [setup.writer.short_query(_CHAT_TOKENS) for _ in range(_CHAT_QUESTIONS)]
    replies = [await setup.server.reply(replace(query, temperature=_CHAT_TEMPERATURE)) for query in queries]
    return Measurement(_CHAT_QUESTIONS * _CHAT_TOKENS / sum(reply.seconds for reply in replies))


async def edit(setup: TrialSetup) -> Measurement:
    server, writer = setup.server, setup.writer

    async def rename() -> tuple[TimedReply, str]:
        function = draw_function(writer)
        old, new = function.variable, f"my_{function.variable}"
        request = f"Rename the variable `{old}` to `{new}`. Reply with the whole function and nothing else."
        message = ChatMessage("user", f"```python\n{function.source}\n```\n\n{request}")
        query = writer.seeded(writer.query([message], _EDIT_TOKENS))
        reply = await server.reply(replace(query, temperature=_EDIT_TEMPERATURE))
        # A function can come up twice among a few hundred, and then another is taken.
        known = function.source + "\n" + re.sub(rf"\b{old}\b", new, function.source)
        return reply, known if server.is_cold(reply) else ""

    return await speed.copying_rate(rename, _LEAST_KEPT, "functions that were not cached")


async def prompt(setup: TrialSetup) -> Measurement:
    return await speed.prefill(setup, _PROMPT_TOKENS)


async def team(setup: TrialSetup) -> Measurement:
    server, writer = setup.server, setup.writer
    chats, _ = await _open_conversations(setup, _TEAM_SIZE, _CONVERSATION_TOKENS)
    replies = []
    for _round in range(_TEAM_ROUNDS):
        chats = [next_turn(chat, writer, _TEAM_MESSAGE_TOKENS) for chat in chats]
        replies += [await server.reply(writer.query(chat, _TEAM_REPLY_TOKENS)) for chat in chats]
    return Measurement(sum(reply.seconds for reply in replies), prompt_account(replies))


async def restart(setup: TrialSetup) -> Measurement:
    server, writer = setup.server, setup.writer
    assert setup.restart_command
    [chat], _ = await _open_conversations(setup, 1, _RESTARTED_TOKENS)
    await restart_server(server.client, setup.restart_command)
    reply = await server.reply(writer.query(next_turn(chat, writer), max_tokens=1))
    return Measurement(reply.seconds, prompt_account([reply]))


async def deep(setup: TrialSetup) -> Measurement:
    server, writer = setup.server, setup.writer
    chats, openings = await _open_conversations(setup, _DEEP_STREAMS, _CONVERSATION_TOKENS)
    queries = [writer.seeded(writer.query(next_turn(chat, writer), _DEEP_TOKENS)) for chat in chats]
    replies, seconds = await server.replies_at_once(queries)
    for opening, reply in zip(openings, replies, strict=True):
        server.check_cached(reply, opening.usage.prompt_tokens)
    return Measurement(seconds, prompt_account(replies))


async def predictable(setup: TrialSetup) -> Measurement:
    """Random weights copy nothing, so a bias makes the reply one token over and over."""
    query = setup.writer.short_query(_PREDICTABLE_TOKENS)
    favoured = setup.writer.rng.choice(_WORD_IDS)
    reply = await setup.server.reply(replace(query, temperature=0, favoured_token=favoured))
    middle = len(reply.text) // 2
    if reply.text.find(reply.text[middle:]) == middle:
        raise CheckFailed("the reply does not repeat itself, so logit_bias had no effect")
    return Measurement(reply.usage.completion_tokens / reply.seconds)


async def _open_conversations(
    setup: TrialSetup, count: int, tokens: int
) -> tuple[list[Chat], Sequence[TimedReply]]:
    """Their first turns, which are not timed."""
    chats = [setup.writer.long_chat(tokens) for _ in range(count)]
    replies = [await setup.server.reply(setup.writer.query(chat, max_tokens=1)) for chat in chats]
    for reply in replies:
        setup.server.check_cold(reply)
    return chats, replies
