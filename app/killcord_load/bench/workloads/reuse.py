"""Workloads whose prompts overlap, and the account of how much of them was computed."""

from collections.abc import Sequence

import trio

from killcord_load.bench.measuring import BenchServer, Measurement, TimedReply, TrialSetup
from killcord_load.bench.workloads.agent_script import Chat, agent_script
from killcord_load.client import server_info
from killcord_load.client.values import ChatMessage

_FANOUT_QUESTIONS = 8
_FANOUT_SYSTEM_TOKENS = 1700
_FANOUT_REPLY_TOKENS = 48
_AGENT_REPLY_TOKENS = 24
_COUNTERS = ("checkpoints_made", "checkpoints_evicted", "checkpoints_restored", "full_recomputations")


async def fanout(setup: TrialSetup) -> Measurement:
    server, writer = setup.server, setup.writer
    system = ChatMessage("system", writer.prose(_FANOUT_SYSTEM_TOKENS))
    chats = [[system, ChatMessage("user", writer.question())] for _ in range(_FANOUT_QUESTIONS)]
    before = await server_info.figures(server.client)
    replies, seconds = await server.replies_at_once([writer.query(c, _FANOUT_REPLY_TOKENS) for c in chats])
    server.check_cold(min(replies, key=lambda reply: reply.usage.cached_tokens or 0))
    return Measurement(seconds, await _account(server, chats, replies, before))


async def agent(setup: TrialSetup) -> Measurement:
    server = setup.server
    chats = agent_script(setup.writer)
    queries = [setup.writer.query(chat, _AGENT_REPLY_TOKENS) for chat in chats]
    before = await server_info.figures(server.client)
    start = trio.current_time()
    replies = [await server.reply(query) for query in queries]
    seconds = trio.current_time() - start
    server.check_cold(replies[0])
    return Measurement(seconds, await _account(server, chats, replies, before))


def fewest_tokens(prompts: Sequence[Sequence[int]]) -> int:
    """Each prompt's length less its longest common prefix with an earlier one, summed."""
    # That is the number of distinct prefixes, which are the nodes of a trie.
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def prompt_account(replies: Sequence[TimedReply]) -> dict[str, float]:
    sent = sum(reply.usage.prompt_tokens for reply in replies)
    cached = [reply.usage.cached_tokens for reply in replies if reply.usage.cached_tokens is not None]
    account: dict[str, float] = {"prompt_tokens_sent": sent}
    if cached:
        account["prompt_tokens_computed"] = sent - sum(cached)
    return account


async def _account(
    server: BenchServer, chats: Sequence[Chat], replies: Sequence[TimedReply], before: dict[str, int]
) -> dict[str, float]:
    after = await server_info.figures(server.client)
    account = prompt_account(replies)
    if minimum := await _minimum(server, chats, replies):
        account["prompt_tokens_minimum"] = minimum
    if "prompt_tokens_computed" in account and minimum:
        account["computed_over_minimum"] = account["prompt_tokens_computed"] / minimum
    return account | {
        name: after[name] - before[name] for name in _COUNTERS if name in before and name in after
    }


async def _minimum(server: BenchServer, chats: Sequence[Chat], replies: Sequence[TimedReply]) -> int | None:
    prompts = []
    for chat, reply in zip(chats, replies, strict=True):
        if (
            tokens := await server_info.prompt_tokens(server.client, chat, reply.usage.prompt_tokens)
        ) is None:
            return None
        prompts.append(tokens)
    return fewest_tokens(prompts)
