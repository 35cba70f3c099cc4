"""Workloads whose prompts overlap, and the account of how much of them was computed."""

from collections.abc import Sequence

import trio

from killcord_load.bench.subject import Reply, Subject
from killcord_load.bench.workloads.agent_script import Chat, agent_script
from killcord_load.bench.workloads.stage import Sample, Stage
from killcord_load.client import insight
from killcord_load.client.values import Message

_FANOUT_QUESTIONS = 8
_FANOUT_SYSTEM_TOKENS = 1700
_FANOUT_REPLY_TOKENS = 48
_AGENT_REPLY_TOKENS = 24
_COUNTERS = ("checkpoints_made", "checkpoints_evicted", "checkpoints_restored", "full_recomputations")


async def fanout(stage: Stage) -> Sample:
    subject, writer = stage.subject, stage.writer
    system = Message("system", writer.prose(_FANOUT_SYSTEM_TOKENS))
    chats = [[system, Message("user", writer.question())] for _ in range(_FANOUT_QUESTIONS)]
    before = await insight.figures(subject.client)
    replies, seconds = await subject.replies_at_once([writer.ask(c, _FANOUT_REPLY_TOKENS) for c in chats])
    subject.check_cold(min(replies, key=lambda reply: reply.usage.cached_tokens or 0))
    return Sample(seconds, await _account(subject, chats, replies, before))


async def agent(stage: Stage) -> Sample:
    subject = stage.subject
    chats = agent_script(stage.writer)
    asks = [stage.writer.ask(chat, _AGENT_REPLY_TOKENS) for chat in chats]
    before = await insight.figures(subject.client)
    start = trio.current_time()
    replies = [await subject.reply(ask) for ask in asks]
    seconds = trio.current_time() - start
    subject.check_cold(replies[0])
    return Sample(seconds, await _account(subject, chats, replies, before))


def fewest_tokens(prompts: Sequence[Sequence[int]]) -> int:
    """Each prompt's length less its longest common prefix with an earlier one, summed."""
    # That is the number of distinct prefixes, which are the nodes of a trie.
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = -1
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


async def _account(
    subject: Subject, chats: Sequence[Chat], replies: Sequence[Reply], before: dict[str, int]
) -> dict[str, float]:
    after = await insight.figures(subject.client)
    sent = sum(reply.usage.prompt_tokens for reply in replies)
    cached = [reply.usage.cached_tokens for reply in replies if reply.usage.cached_tokens is not None]
    account: dict[str, float] = {"prompt_tokens_sent": sent}
    if cached:
        account["prompt_tokens_computed"] = sent - sum(cached)
    if minimum := await _minimum(subject, chats, replies):
        account["prompt_tokens_minimum"] = minimum
    if cached and minimum:
        account["computed_over_minimum"] = account["prompt_tokens_computed"] / minimum
    return account | {
        name: after[name] - before[name] for name in _COUNTERS if name in before and name in after
    }


async def _minimum(subject: Subject, chats: Sequence[Chat], replies: Sequence[Reply]) -> int | None:
    prompts = []
    for chat, reply in zip(chats, replies, strict=True):
        if (tokens := await insight.prompt_tokens(subject.client, chat, reply.usage.prompt_tokens)) is None:
            return None
        prompts.append(tokens)
    return fewest_tokens(prompts)
