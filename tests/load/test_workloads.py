"""What the other workloads send, and what they accept as an answer."""

import json
from dataclasses import replace

import pytest
import trio

from killcord.testing import ScriptedBackend
from load.mocks import BRISK, Peer, events, only_cell, race, response
from support.engines import load, until
from support.serving import serving

STREAM_HEAD = b"HTTP/1.1 200 OK\r\n\r\n"
TEXT = events({"choices": [{"delta": {"content": "word"}}]})
KEEP_ALIVE = events({"choices": [{"delta": {}}]})


def copier(prompt):
    passage, cue = prompt.partition("\n\n")[0], prompt.rpartition("\n\n")[2]
    return passage[len(cue) :] + " " + passage


def record(body, tokens, value=lambda values: values[0]):
    if "response_format" not in body:
        return "word"
    fields = body["response_format"]["json_schema"]["schema"]["properties"]
    return json.dumps({key: value(field["enum"]) for key, field in fields.items()})


async def cell_of(peer, workload, **options):
    async with peer.serve() as url:
        return only_cell(await race(url, workloads=[workload], **options))


async def test_the_plain_workloads_run_on_killcord():
    async with serving(ScriptedBackend()) as server:
        report = await race(f"k={server.url}", workloads=["single,crowd,prefill"])
        generated = server.engine.status().totals.generated_tokens
    assert [row.cells["k"].miss for row in report.workloads.values()] == [None] * 3
    assert 0 < generated - (200 + 16 * 128) < 24
    assert report.workloads["prefill"].cells["k"].details["prompt_tokens_sent"] == pytest.approx(2000, abs=40)


async def test_crowd_sends_sixteen_unrelated_prompts_at_once_with_the_stated_sampling():
    everyone = trio.Event()

    class Waits(Peer):
        async def reply(self, body, stream):
            if len(self.asked(128)) == 16:
                everyone.set()
            if body["max_tokens"] == 128:
                await everyone.wait()
            await super().reply(body, stream)

    peer = Waits()
    assert (await cell_of(peer, "crowd")).miss is None
    assert len({body["messages"][0]["content"] for body in peer.asked(128)}) == 16
    stated = {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "ignore_eos": True,
        "stream": True,
    }
    assert all(body.items() >= stated.items() for body in peer.asked(128))


@pytest.mark.parametrize(
    ("workload", "behaviour", "reason"),
    [
        ("single", {"most_tokens": 57}, "57 tokens where 200 were asked for"),
        ("crowd", {"most_tokens": 127}, "127 tokens where 128 were asked for"),
        ("single", {"say": lambda body, tokens: ""}, "no text came"),
        ("prefill", {"longest_prompt": 1024}, "1024 prompt tokens where about"),
        ("stall", {}, "ended while it was still needed"),
        ("hangup", {}, "ended while it was still needed"),
        ("copy", {}, "copied none of 5 passages"),
        ("schema", {}, "not a JSON object"),
        ("schema", {"say": lambda body, tokens: "{}"}, "does not match"),
        ("schema", {"say": lambda body, tokens: record(body, tokens, lambda values: 1)}, "does not match"),
    ],
)
async def test_work_that_was_not_done_gets_no_figure(workload, behaviour, reason):
    cell = await cell_of(Peer(**behaviour), workload, timing=replace(BRISK, decode_seconds=(30, 30)))
    assert (cell.median, cell.miss.kind) == (None, "failed")
    assert reason in cell.miss.reason


async def test_stall_takes_keep_alives_for_no_token_and_spans_the_whole_prompt():
    arrived, answered, silence = trio.Event(), trio.Event(), 0.2

    class Stalls(Peer):
        async def reply(self, body, stream):
            if body["max_tokens"] > 1000:
                await stream.send_all(STREAM_HEAD)
                while True:
                    await stream.send_all(KEEP_ALIVE if arrived.is_set() and not answered.is_set() else TEXT)
                    await trio.sleep(0.002)
            if len(body["messages"][0]["content"]) > 10_000:
                arrived.set()
                await trio.sleep(silence)
                answered.set()
            await super().reply(body, stream)

    cell = await cell_of(Stalls(), "stall")
    assert cell.median > silence / 2
    assert cell.details["long_prompt_seconds"] >= silence
    assert cell.details["prompt_tokens_sent"] == pytest.approx(3000, abs=30)


async def test_stall_and_hangup_leave_killcord_with_nothing_to_do():
    async with serving(ScriptedBackend(step_seconds=0.005)) as server:
        report = await race(f"k={server.url}", workloads=["stall,hangup"])
        await until(lambda: load(server.engine) == (0, 0))
        cancelled = server.engine.status().totals.cancelled
    stall, hangup = (row.cells["k"] for row in report.workloads.values())
    assert (stall.miss, hangup.miss) == (None, None)
    assert len(hangup.details) == 3
    assert hangup.median == max(hangup.details.values())
    assert 2 <= cancelled <= 1 + 3 * 16


async def test_hangup_has_sixteen_clients_in_each_phase():
    class Endless(Peer):
        async def reply(self, body, stream):
            if body["max_tokens"] < 1000:
                return await super().reply(body, stream)
            await stream.send_all(STREAM_HEAD + TEXT)
            return await stream.receive_some()

    peer = Endless()
    cell = await cell_of(
        peer, "hangup", timing=replace(BRISK, decode_seconds=(0.5, 0.5), prefill_seconds=(0.5, 0.5))
    )
    phases = [("stream" in body, len(body["messages"][0]["content"]) > 5000) for body in peer.asked(1500)]
    assert cell.miss is None
    assert phases == [(True, False)] * 16 + [(False, False)] * 16 + [(True, True)] * 16


async def test_storm_counts_only_the_patient_clients_of_killcord():
    async with serving(ScriptedBackend(step_seconds=0.005)) as server:
        cell = only_cell(await race(server.url, workloads=["storm"]))
        await until(lambda: load(server.engine) == (0, 0))
        cancelled = server.engine.status().totals.cancelled
    assert 2 <= cell.details["leavers_sent"] <= 8
    assert 1 <= cancelled <= cell.details["leavers_sent"]
    assert cell.details["share_of_undisturbed"] == cell.median / cell.details["undisturbed_tokens_per_second"]


@pytest.mark.parametrize("status", [429, 400])
async def test_a_storm_may_be_shed_but_not_rejected(status):
    class Sheds(Peer):
        async def reply(self, body, stream):
            if body["max_tokens"] == 128:
                return await stream.send_all(response(b"no", status))
            await trio.sleep(0.01)
            return await super().reply(body, stream)

    cell = await cell_of(Sheds(), "storm")
    if status == 429:
        assert cell.details["leavers_refused"] >= 1
    else:
        assert (cell.miss.kind, cell.miss.reason) == ("unsupported", "HTTP 400: no")


async def test_copy_runs_on_killcord():
    async with serving(ScriptedBackend(copier)) as server:
        cell = only_cell(await race(server.url, workloads=["copy"]))
    assert cell.details["share_copied"] > 0.85


async def test_copy_is_greedy_and_takes_another_passage_when_the_model_strays():
    peer = Peer(say=lambda body, tokens: copier(body["prompt"]) if len(peer.asked(220)) == 2 else "astray")
    assert (await cell_of(peer, "copy")).details["passages_tried"] == 2
    first, second = peer.asked(220)
    assert first["prompt"] != second["prompt"]
    assert second["temperature"] == 0


async def test_schema_asks_for_twelve_long_keys_strictly():
    peer = Peer(say=record, most_tokens=200)
    cell = await cell_of(peer, "schema")
    body = peer.bodies[-1]
    wrapper = body["response_format"]["json_schema"]
    assert cell.details == {"tokens_per_reply": 200}
    assert wrapper["strict"] is True
    assert [len(key) > 30 for key in wrapper["schema"]["required"]] == [True] * 12
    assert "ignore_eos" not in body
