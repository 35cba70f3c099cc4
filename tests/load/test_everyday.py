"""What the everyday workloads send, and what they accept as an answer."""

import ast
import json
import re
import shlex
from functools import partial
from itertools import pairwise

import pytest

from killcord.testing import ScriptedBackend
from killcord_load.text.real import RealWriter, draw_function
from killcord_load.text.writer import TokenScale
from load.mocks import VARIANT_OPTIONS, Peer, only_cell, race, response
from support.serving import serving


class Forgetful(Peer):
    async def reply(self, body, stream):
        self.seen.clear()
        await super().reply(body, stream)


def editor(body, tokens):
    code = re.match(r"```python\n(.*)\n```", body["messages"][0]["content"], re.DOTALL)
    return code[1] if code else "word"


def extractor(body, tokens, spoil=lambda record: record):
    if len(body["messages"]) == 1:
        return "word " * tokens
    system, note = (message["content"] for message in body["messages"])
    identifier = re.search(r"[A-Z]{2}-\d+", note)[0]
    return json.dumps(spoil(dict.fromkeys(re.findall(r'"(\w+)":', system), identifier)))


def careless_extractor(spoil):
    return Peer(say=partial(extractor, spoil=spoil))


async def cell_of(peer, workload, **options):
    async with peer.serve() as url:
        variants = {name: [url] for name in VARIANT_OPTIONS}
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


async def test_window_copy_and_chat_draft_go_to_their_own_servers():
    main, window, drafting = Peer(), Peer(), Peer()
    async with main.serve() as a, window.serve() as b, drafting.serve() as c:
        await race(a, workloads=["window-copy,chat-draft"], large=[a], windows=[b], large_drafts=[c])
    assert (main.bodies, len(window.asked(400)), len(drafting.asked(128))) == ([], 1, 3)


async def test_extract_sends_one_form_and_fresh_notes_as_an_application_would():
    peer = Peer(say=extractor, most_tokens=60)
    cell = await cell_of(peer, "extract", repeats=3)
    assert (cell.details["forms_filled"], cell.details["reply_tokens"]) == (20, 1200)
    bodies = peer.asked(300)
    forms, notes = ([body["messages"][index]["content"] for body in bodies] for index in (0, 1))
    assert (len(set(forms[:20])), len(set(forms)), len(set(notes))) == (1, 3, 60)
    assert all(form.count('":') == 7 for form in forms)
    for body in bodies:
        assert body["temperature"] == 0
        assert not body.keys() & {"seed", "response_format", "ignore_eos"}


async def test_extract_takes_json_in_a_code_fence():
    peer = Peer(say=lambda body, tokens: f"```json\n{extractor(body, tokens)}\n```\n")
    assert (await cell_of(peer, "extract")).details["forms_filled"] == 20


@pytest.mark.parametrize("workload", ["hybrid-copy", "window-copy"])
async def test_a_copy_on_random_weights_is_greedy_and_favours_one_token(workload):
    peer = Peer()
    assert (await cell_of(peer, workload)).miss is None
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
        ("extract", Peer(), "true", "only 0 of 20 replies"),
        ("extract", careless_extractor(lambda it: dict([*it.items()][:-1])), "true", "only 0 of 20"),
        ("extract", careless_extractor(lambda it: dict.fromkeys(it, "AB-1")), "true", "only 0 of 20"),
        ("restart", Peer(), "true", "did not stop"),
        ("restart", Peer(), "exit 3", "ended with status 3"),
    ],
)
async def test_work_that_was_not_done_gets_no_figure(workload, peer, command, reason):
    cell = await cell_of(peer, workload, restarts=[command])
    assert (cell.median, cell.miss.kind) == (None, "failed")
    assert reason in cell.miss.reason


@pytest.mark.parametrize("workload", ["prompt", "team", "deep", "extract"])
async def test_a_seed_used_twice_is_not_cold(workload):
    peer = Peer(say=extractor) if workload == "extract" else Peer()
    await cell_of(peer, workload)
    assert "cached already" in (await cell_of(peer, workload)).miss.reason
