"""What the everyday workloads send, and what they accept as an answer."""

import ast
import re
import shlex
from itertools import pairwise

import pytest

from killcord.testing import ScriptedBackend
from killcord_load.text.real import RealWriter, draw_function
from killcord_load.text.writer import TokenScale
from load.mocks import Peer, only_cell, race, response
from support.serving import serving


class Forgetful(Peer):
    async def reply(self, body, stream):
        self.seen.clear()
        await super().reply(body, stream)


def editor(body, tokens):
    code = re.match(r"```python\n(.*)\n```", body["messages"][0]["content"], re.DOTALL)
    return code[1] if code else "word"


async def cell_of(peer, workload, **options):
    async with peer.serve() as url:
        variants = {name: [url] for name in ("hybrids", "large", "small_pools", "small_pool_hybrids")}
        return only_cell(await race(url, workloads=[workload], **variants, **options))


def test_the_seed_picks_real_text_of_the_stated_length_and_real_code():
    def material(seed):
        writer = RealWriter(seed, TokenScale(4, 0))
        return writer.prose(2000), writer.question(), draw_function(writer)

    text, _, function = first = material("a")
    assert first == material("a")
    assert all(one != other for one, other in zip(first, material("b"), strict=True))
    assert len(text) == pytest.approx(8000, abs=40)
    assert function.source.count(function.variable) >= 3
    assert isinstance(ast.parse(function.source).body[0], ast.FunctionDef)


async def test_each_workload_goes_to_its_own_server():
    main, large, small = Peer(), Peer(), Peer()
    async with main.serve() as a, large.serve() as b, small.serve() as c:
        urls, options = (f"k={a}", f"other={a}/other"), {"large": [f"k={b}"], "small_pools": [f"k={c}"]}
        report = await race(*urls, workloads=["chat,prompt,team"], **options)
    assert (main.bodies, len(large.asked(128)), len(small.asked(24))) == ([], 3, 12)
    assert all(body["temperature"] == 0.3 and "seed" not in body for body in large.asked(128))
    cells = report.workloads["prompt"].cells
    assert cells["k"].details["prompt_tokens_sent"] == pytest.approx(700, abs=15)
    assert (cells["other"].miss.kind, cells["other"].miss.reason) == ("skipped", "it has no --large")


async def test_edit_is_seeded_and_takes_another_function_when_one_is_cached():
    peer = Peer(say=editor)
    cells = [await cell_of(peer, "edit") for _ in range(2)]
    assert [cell.details["passages_tried"] for cell in cells] == [1, 2]
    assert all(body["temperature"] == 0.2 and "seed" in body for body in peer.asked(200))


@pytest.mark.parametrize(
    ("peer_type", "computed"), [(Peer, range(700, 1100)), (Forgetful, range(24_000, 27_000))]
)
async def test_team_takes_turns_and_tells_what_was_computed_again(peer_type, computed):
    peer = peer_type()
    cell = await cell_of(peer, "team-hybrid")
    chats = [body["messages"] for body in peer.bodies[-18:]]
    assert len({chat[0]["content"] for chat in chats}) == 6
    for first in range(6):
        assert all(later[:-2] == earlier for earlier, later in pairwise(chats[first::6]))
    assert cell.details["prompt_tokens_computed"] in computed


async def test_deep_continues_four_cached_conversations_with_seeds():
    peer = Peer()
    cell = await cell_of(peer, "deep")
    assert len({body["seed"] for body in peer.asked(96)}) == 4
    assert cell.details["prompt_tokens_sent"] - cell.details["prompt_tokens_computed"] == pytest.approx(
        8000, abs=80
    )


async def test_hybrid_copy_is_greedy_and_favours_one_token():
    peer = Peer()
    assert (await cell_of(peer, "hybrid-copy")).miss is None
    [body] = peer.asked(400)
    assert (body["temperature"], list(body["logit_bias"].values())) == (0, [100])


async def test_latecomer_times_the_long_prompt_on_killcord():
    async with serving(ScriptedBackend(step_seconds=0.005)) as server:
        cell = only_cell(await race(server.url, workloads=["latecomer"]))
    assert cell.details["prompt_tokens_sent"] == pytest.approx(3000, abs=60)
    assert cell.details["longest_gap_seconds"] > 0


@pytest.mark.parametrize("remembers", [True, False])
async def test_restart_waits_for_the_new_server_and_times_the_next_turn(tmp_path, remembers):
    stopped, refusals = tmp_path / "stopped", []

    class Restarts(Peer):
        async def answer(self, path, body, stream):
            if not stopped.exists():
                return await super().answer(path, body, stream)
            refusals.extend([path] if body else [])
            if len(refusals) == 2:
                stopped.unlink()
                self.seen = self.seen if remembers else []
            return await stream.send_all(response(b"loading", 503))

    cell = await cell_of(Restarts(), "restart", restarts=[f"A=b touch {shlex.quote(str(stopped))}"])
    assert len(refusals) == 2
    assert cell.details["prompt_tokens_computed"] == pytest.approx(50 if remembers else 3450, abs=30)


@pytest.mark.parametrize(
    ("workload", "peer", "command", "reason"),
    [
        ("chat", Peer(most_tokens=100), "true", "100 tokens where 128 were asked for"),
        ("edit", Peer(), "true", "copied none of 5 functions"),
        ("team", Peer(longest_prompt=1024), "true", "1024 prompt tokens where about"),
        ("deep", Forgetful(), "true", "were still cached"),
        ("hybrid-copy", Peer(say=lambda body, tokens: str([*range(tokens)])), "true", "does not repeat"),
        ("restart", Peer(), "true", "did not stop"),
        ("restart", Peer(), "exit 3", "ended with status 3"),
    ],
)
async def test_work_that_was_not_done_gets_no_figure(workload, peer, command, reason):
    cell = await cell_of(peer, workload, restarts=[command])
    assert (cell.median, cell.miss.kind) == (None, "failed")
    assert reason in cell.miss.reason


@pytest.mark.parametrize("workload", ["prompt", "team", "deep"])
async def test_a_seed_used_twice_is_not_cold(workload):
    peer = Peer()
    await cell_of(peer, workload)
    assert "cached already" in (await cell_of(peer, workload)).miss.reason
