"""The fanout and agent workloads."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord.testing import ScriptedBackend
from killcord_load.bench.workloads.agent_script import agent_script
from killcord_load.bench.workloads.reuse import fewest_tokens
from killcord_load.text.writer import TokenScale, Writer
from load.mocks import Peer, only_cell, race, shared_length
from support.serving import serving


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=8))
def test_the_minimum_is_each_length_less_the_longest_prefix_shared_with_an_earlier_prompt(prompts):
    shared = [
        max((shared_length(prompt, earlier) for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    ]
    assert fewest_tokens(prompts) == sum(map(len, prompts)) - sum(shared)


@pytest.mark.parametrize("seed", range(20))
def test_every_agent_script_has_turns_retries_sub_agents_and_titles(seed):
    chats = agent_script(Writer(str(seed), TokenScale(4, 0)))
    on_system = [chat for chat in chats if chat[0] == chats[0][0]]
    assert (len(chats), len(on_system)) == (29, 26)
    assert len({tuple(chat) for chat in chats}) == 28
    assert len({chat[1] for chat in on_system}) >= 4
    edits = [a for a, b in itertools.combinations(on_system, 2) if a[:-1] == b[:-1] and a != b]
    assert len(edits) >= 6
    for chat in on_system:
        assert [message.role for message in chat[1:]] == (["user", "assistant"] * 20)[: len(chat) - 1]
        assert len(chat) == 2 or chat[:-2] in on_system


@pytest.mark.parametrize("cache_report", ["usage", "timings"])
async def test_a_perfect_cache_computes_about_the_minimum(cache_report):
    peer = Peer(tokenizes=True, cache_report=cache_report)
    async with peer.serve() as url:
        details = only_cell(await race(url, workloads=["agent"])).details
    assert 6200 < details["prompt_tokens_minimum"] < 6800
    # It has the template's opening from the warm-up already.
    assert 0 <= details["prompt_tokens_minimum"] - details["prompt_tokens_computed"] < 4
    assert details["prompt_tokens_sent"] == sum(map(len, peer.seen[-29:]))
    assert "checkpoints_made" not in details


async def test_a_repeat_finds_nothing_of_the_one_before_in_the_cache():
    async with Peer(tokenizes=True).serve() as url:
        _, repeat = only_cell(await race(url, workloads=["agent"], repeats=2)).samples
    assert repeat.details["prompt_tokens_minimum"] - repeat.details["prompt_tokens_computed"] < 8


async def test_what_a_server_does_not_report_is_not_shown():
    async with Peer(cache_report=None).serve() as url:
        assert list(only_cell(await race(url, workloads=["agent"])).details) == ["prompt_tokens_sent"]


async def test_tokens_that_disagree_with_usage_give_no_minimum():
    async with Peer(tokenizes=True, longest_prompt=1650).serve() as url:
        details = only_cell(await race(url, workloads=["fanout"])).details
    assert list(details) == ["prompt_tokens_sent", "prompt_tokens_computed"]


async def test_counters_are_the_change_over_the_workload():
    peer = Peer()
    totals = lambda: {"checkpoints_made": 2 * len(peer.bodies), "full_recomputations": 7}  # noqa: E731
    peer.pages["/status"] = lambda: (200, {"running": 0, "waiting": 0, "totals": totals()})
    async with peer.serve() as url:
        details = only_cell(await race(url, workloads=["fanout"])).details
    assert (details["checkpoints_made"], details["full_recomputations"]) == (16, 0)


async def test_the_history_does_not_depend_on_the_replies():
    one, other = Peer(), Peer(say=lambda body, tokens: "\ufffd<|im_end|>\x00")
    async with one.serve() as first, other.serve() as second:
        await race(first, second, workloads=["agent"])
    assert len(one.asked(24)) == 29
    assert one.asked(24) == other.asked(24)


async def test_agent_hybrid_goes_to_the_second_url_of_those_that_have_one():
    plain, hybrid = Peer(), Peer()
    async with plain.serve() as a, Peer().serve() as b, hybrid.serve() as h:
        report = await race(f"a={a}", f"b={b}", hybrids=[f"a={h}"], workloads=["agent,agent-hybrid"])
    assert len(plain.asked(24)) == len(hybrid.asked(24)) == 29
    assert plain.asked(24)[0]["messages"] != hybrid.asked(24)[0]["messages"]
    cells = report.workloads["agent-hybrid"].cells
    assert (cells["a"].miss, cells["b"].miss.kind) == (None, "skipped")


@pytest.mark.parametrize("workload", ["fanout", "agent", "prefill"])
async def test_a_seed_used_twice_on_one_server_is_caught(workload):
    async with Peer().serve() as url:
        first, second = [only_cell(await race(url, workloads=[workload])) for _ in range(2)]
    assert first.miss is None
    assert "cached already" in second.miss.reason


@pytest.mark.parametrize(("workload", "generated"), [("fanout", 8 * 48), ("agent", 29 * 24)])
async def test_killcord_accounts_for_its_prompt_tokens(workload, generated):
    async with serving(ScriptedBackend()) as server:
        details = only_cell(await race(server.url, workloads=[workload])).details
        totals = server.engine.status().totals
    assert generated <= totals.generated_tokens < generated + 24
    assert details["prompt_tokens_minimum"] - 20 < details["prompt_tokens_computed"]
    assert details["prompt_tokens_computed"] < details["prompt_tokens_sent"] / 2
    assert details.keys() >= {"checkpoints_made", "checkpoints_evicted", "checkpoints_restored"}
    assert details["full_recomputations"] == 0
