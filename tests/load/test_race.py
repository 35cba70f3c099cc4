"""The order of a run, the waits in it, and what is made of its measurements."""

import json
from dataclasses import replace

import pytest
import trio

from killcord import KillcordError
from killcord_load.bench.run import Benchmark
from load.mocks import BRISK, Peer, only_cell, plan_for, race, response

GAUGES = {
    "/status": lambda live: {"running": 0, "waiting": live},
    "/slots": lambda live: [{"is_processing": False}, {"is_processing": bool(live)}],
    "/metrics": lambda live: (
        b"# HELP x\nllamacpp:requests_processing %d\nllamacpp:requests_deferred 0\n" % live
    ),
}


def prompts(peer, max_tokens):
    return [body["messages"][0]["content"] for body in peer.asked(max_tokens)]


async def test_servers_take_turns_on_the_same_prompts_which_are_fresh_each_time():
    one, other, trials = Peer(), Peer(), []
    async with one.serve() as a, other.serve() as b:
        plan = plan_for([f"a={a}", f"b={b}"], workloads=["single,crowd"], repeats=2)
        await Benchmark(replace(plan, timing=BRISK), trials.append).run()
    assert [trial.label for trial in trials] == list("ababbaba")
    assert [trial.workload for trial in trials[::2]] == ["single", "crowd"] * 2
    sent = [sorted(prompts(peer, 200) + prompts(peer, 128)) for peer in (one, other)]
    assert sent[0] == sent[1]
    assert len(set(sent[0])) == 2 * 17


async def test_a_seed_repeats_a_run_and_without_one_each_run_differs():
    peer = Peer()
    async with peer.serve() as url:
        first = await race(url, workloads=["single"], seed=None)
        await race(url, workloads=["single"], seed=None)
        await race(url, workloads=["single"], seed=first.seed)
    drawn, redrawn, repeated = peer.asked(200)
    assert drawn == repeated != redrawn


@pytest.mark.parametrize("path", GAUGES)
async def test_the_next_server_waits_until_the_last_says_it_is_idle(path):
    busy, following, looks = Peer(), Peer(), []

    def gauge():
        if busy.asked(200):
            looks.append(len(following.asked(200)))
        return 200, GAUGES[path](int(0 < len(looks) <= 5))

    busy.pages[path] = gauge
    async with busy.serve() as a, following.serve() as b:
        await race(a, b, workloads=["single"])
    assert looks == [0] * 7
    assert len(following.asked(200)) == 1


async def test_a_server_without_a_gauge_is_busy_while_it_is_slow():
    following, looks = Peer(), []

    class Lingers(Peer):
        async def reply(self, body, stream):
            if self.asked(200) and body["max_tokens"] == 8:
                looks.append(len(following.asked(200)))
                await trio.sleep(0.4 if len(looks) == 2 else 0)
            await super().reply(body, stream)

    async with Lingers().serve() as a, following.serve() as b:
        await race(a, b, workloads=["single"])
    assert len(looks) >= 4
    assert not any(looks)


async def test_a_server_that_stays_busy_ends_the_run_and_keeps_what_was_measured():
    peer = Peer()
    peer.pages["/status"] = lambda: (200, GAUGES["/status"](len(peer.asked(200))))
    async with peer.serve() as url:
        plan = plan_for([f"a={url}"], workloads=["single,crowd"])
        running = Benchmark(replace(plan, timing=replace(BRISK, limit_seconds=1, poll_seconds=0.05)))
        with pytest.raises(KillcordError, match="still busy after 1 s"):
            await running.run()
    single, crowd = (row.cells["a"] for row in running.report().workloads.values())
    assert (len(single.samples), crowd.miss.kind) == (1, "skipped")


@pytest.mark.parametrize(("status", "kind"), [(400, "unsupported"), (404, "unsupported"), (500, "failed")])
async def test_a_refused_workload_is_not_tried_again_and_the_run_goes_on(status, kind):
    class Refuses(Peer):
        async def reply(self, body, stream):
            if "response_format" not in body:
                return await super().reply(body, stream)
            error = {"error": {"message": "no\nschemas"}}
            return await stream.send_all(response(json.dumps(error).encode(), status))

    peer = Refuses()
    async with peer.serve() as url:
        report = await race(f"a={url}", workloads=["schema,single"], repeats=2)
    schema, single = (row.cells["a"] for row in report.workloads.values())
    assert (schema.miss.kind, schema.miss.reason) == (kind, f"HTTP {status}: no schemas")
    assert (len(peer.asked(1500)), len(single.samples)) == (1, 2)


async def test_a_measurement_that_never_ends_fails():
    class Hangs(Peer):
        async def reply(self, body, stream):
            if body["max_tokens"] == 200:
                await trio.sleep_forever()
            await super().reply(body, stream)

    async with Hangs().serve() as url:
        cell = only_cell(await race(url, workloads=["single"], timing=replace(BRISK, limit_seconds=1)))
    assert (cell.miss.kind, cell.miss.reason) == ("failed", "it took over 1 s")


async def test_without_usage_in_streams_counted_replies_are_not_streamed():
    peer = Peer(streams_usage=False)
    async with peer.serve() as url:
        report = await race(url, workloads=["single"])
    assert only_cell(report).miss is None
    assert report.servers[0].streams_usage is False
    assert "stream" not in peer.asked(200)[0]


async def test_each_server_gets_its_own_model_name_and_fields():
    models = {"/v1/models": lambda: (200, {"data": [{"id": "listed"}]})}
    one, other = Peer(pages=models), Peer(pages=models)
    async with one.serve() as a, other.serve() as b:
        await race(f"a={a}", f"b={b}/v1", workloads=["single"], fields=['b={"model": "chosen", "top_k": 7}'])
    sent = [(body["model"], body["top_k"]) for body in one.asked(200) + other.asked(200)]
    assert sent == [("listed", 40), ("chosen", 7)]
