"""What a storm does to a server, and what it makes of good and bad ones."""

from dataclasses import replace
from itertools import islice

import psutil
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from killcord import KillcordError
from killcord.testing import ScriptedBackend
from killcord_load.storm import StormPlan
from killcord_load.storm.patients import Histogram
from killcord_load.storm.plan import WAYS
from killcord_load.storm.script import Prompts, script
from killcord_load.text.writer import TokenScale
from load.mocks import events, response
from load.storm_mocks import LEAVER_TOKENS, PATIENT_TOKENS, STREAM_HEAD, Slotted, failed_checks, storm_on
from support.engines import load, until
from support.serving import serving


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_killcord_takes_every_kind_of_hangup(api):
    # The server shares this process, so its own counts of tasks and threads would include the test's.
    async with serving(ScriptedBackend(step_seconds=0.002)) as server:
        report = await storm_on(server.url, api=api, hangups=50, read_status=False)
        await until(lambda: load(server.engine) == (0, 0))
        cancelled = server.engine.status().totals.cancelled
    assert (failed_checks(report), report.passed, report.skipped) == ([], True, {})
    assert [(kind.hangups, kind.errors) for kind in report.kinds] == [(2, {})] * 25
    assert 10 <= cancelled <= 40  # all who saw text, and none who was still uploading


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_a_server_that_heeds_hangups_passes(api):
    peer = Slotted()
    async with peer.serve() as url:
        report = await storm_on(url, hangups=20, api=api)
    assert (report.passed, report.hangups, list(report.skipped)) == (True, 20, ["h2-reset"])
    assert {kind.way for kind in report.kinds} == set(WAYS) - {"h2-reset"}
    phases = report.phases.values()
    replies = sum(body["max_tokens"] == PATIENT_TOKENS for body in peer.bodies)
    assert sum(phase.replies for phase in phases) == replies
    assert sum(p.tokens_per_second * p.seconds for p in phases) == pytest.approx(replies * PATIENT_TOKENS)
    assert sum(p.first_token_seconds.count for p in phases if p.first_token_seconds) == replies
    assert sum(point.hangups_per_second * point.seconds for point in report.timeline) == pytest.approx(20)


@pytest.mark.parametrize("status", [None, lambda: {"running": 0, "waiting": 0}], ids=["silent", "lying"])
async def test_a_server_that_ignores_hangups_is_caught(status):
    async with Slotted(heeds_hangups=False, status=status).serve() as url:
        report = await storm_on(url, hangups=12, moments=["unstreamed"], timeout_seconds=1.5)
    assert (report.passed, report.recovery_seconds) == (False, None)
    assert failed_checks(report) == ["patient requests", "recovery"]
    assert list(report.failures_by_cause) == ["timeout"]
    assert max(p.first_token_seconds.max for p in report.phases.values() if p.first_token_seconds) >= 1.5


async def test_with_slots_to_spare_it_is_caught_by_its_own_count():
    peer = Slotted(heeds_hangups=False, slots=100, status=lambda: {"running": peer.running, "waiting": 0})
    async with peer.serve() as url:
        report = await storm_on(url, hangups=5, moments=["stream"], timeout_seconds=1.5, settle_seconds=0)
    assert (failed_checks(report), report.leaked) == (["recovery", "leaks"], {"running": 5})


async def test_a_late_recovery_is_timed():
    released = trio.Event()

    class Sulks(Slotted):
        async def reply(self, path, body, stream):
            if self.endings["fin"]:
                await released.wait()
            await super().reply(path, body, stream)

    async def release():
        await until(lambda: "recovery" in stages)
        await trio.sleep(0.8)
        released.set()

    stages = []
    async with Sulks().serve() as url, trio.open_nursery() as nursery:
        nursery.start_soon(release)
        settings = {"hangups": 1, "ways": ["fin"], "moments": ["stream"], "max_recovery_seconds": 0.1}
        report = await storm_on(url, lambda progress: stages.append(progress.stage), **settings)
    assert failed_checks(report) == ["recovery"]
    assert 0.1 < report.recovery_seconds <= report.phases["recovery"].seconds
    assert list(dict.fromkeys(stages)) == ["warm-up", "baseline", "storm", "recovery", "settling"]


@pytest.mark.parametrize(("way", "seen"), [("fin", "fin"), ("rst", "rst"), ("half-close", "fin")])
async def test_the_way_of_leaving_is_what_the_server_sees(way, seen):
    peer = Slotted()
    async with peer.serve() as url:
        await storm_on(url, hangups=3, ways=[way], moments=["unstreamed"])
    assert +peer.endings == {seen: 3}


async def test_sockets_are_bounded_and_all_closed():
    process, peer, most = psutil.Process(), Slotted(slots=100), 0

    def count(progress):
        nonlocal most
        most = max(most, peer.running)

    async with peer.serve() as url:
        before = process.num_fds()
        settings = {"ways": ["stop-reading"], "moments": ["stream"], "hold_seconds": 0.2}
        await storm_on(url, count, hangups=15, concurrency=3, **settings)
        await until(lambda: process.num_fds() <= before)
    assert 3 <= most <= 2 * (3 + 2)  # with the patient two, and those that the server has yet to see go


async def test_time_ends_a_storm_whose_count_is_out_of_reach():
    async with Slotted().serve() as url:
        report = await storm_on(url, hangups=10**6, seconds=0.2, hold_seconds=1000, ways=["stop-reading"])
    assert failed_checks(report) == ["hang-ups"]
    assert 1 <= report.hangups <= 64


async def test_each_patient_failure_is_kept_and_a_leavers_refusal_is_only_counted():
    faults = [
        b"HTTP/1.1 503 -\r\nX-Replica: a\r\nContent-Length: 4\r\n\r\nbusy",
        STREAM_HEAD + events({"choices": [{"delta": {"content": "a"}}]}),
        STREAM_HEAD + events({"error": {"message": "unloaded"}}),
        b"",
    ]

    class Faulty(Slotted):
        storming = False

        async def reply(self, path, body, stream):
            if body["max_tokens"] == LEAVER_TOKENS:
                self.storming = True
                return await stream.send_all(response(b"full", 429))
            if self.storming and faults:
                return await stream.send_all(faults.pop(0))
            return await super().reply(path, body, stream)

    async with Faulty().serve() as url:
        report = await storm_on(url, hangups=2, patients=1, ways=["fin"], moments=["stream"])
    assert [(f.cause, f.status, f.headers.get("x-replica"), f.text_parts) for f in report.failures] == [
        ("HTTP 503", 503, "a", 0),
        ("cut short", 200, "b", 1),
        ("error event", 200, "b", 0),
        ("cut short", None, None, 0),
    ]
    assert all(0 < f.started_seconds < f.failed_seconds for f in report.failures)
    assert report.kinds[0].errors == {"HTTP 429": 8}
    assert failed_checks(report) == ["hang-ups", "patient requests"]


async def test_killcords_own_figures_are_judged():
    def status():
        left = peer.endings.total()
        process = {"tasks": 9, "threads": 5 - min(left, 1), "descriptors": 7 + left}
        figures = {"totals": {"abandoned_tokens": 10 * left}, "most_steps_after_cancel": left}
        return {"running": peer.running, "waiting": 0, "process": process, **figures}

    peer = Slotted(status=status)
    async with peer.serve() as url:
        report = await storm_on(url, hangups=2, ways=["fin"], moments=["stream"], settle_seconds=0.3)
    assert failed_checks(report) == ["leaks", "steps after a hang-up"]
    assert (report.leaked, report.after["abandoned_tokens"]) == ({"descriptors": 2}, 20)


async def test_a_strict_server_gets_only_its_apis_own_fields():
    class Strict(Slotted):
        async def reply(self, path, body, stream):
            if body.keys() - {"messages", "max_tokens", "temperature", "stream"}:
                return await stream.send_all(response(b"unknown field", 400))
            return await super().reply(path, body, stream)

    async with Strict().serve() as url:
        report = await storm_on(url, hangups=2, api="anthropic")
    assert report.passed
    assert "ignore_eos" in report.notes[0]


async def test_a_server_that_fails_undisturbed_gets_no_storm():
    class Broken(Slotted):
        async def reply(self, path, body, stream):
            if body["max_tokens"] == PATIENT_TOKENS:
                return await stream.send_all(response(b"oops", 500))
            return await super().reply(path, body, stream)

    peer = Broken()
    async with peer.serve() as url:
        with pytest.raises(KillcordError, match="even without a storm: HTTP 500: oops"):
            await storm_on(url, hangups=2)
    assert LEAVER_TOKENS not in {body["max_tokens"] for body in peer.bodies}


def test_the_seed_decides_the_leavers():
    def visits(plan):
        return list(islice(script(plan, WAYS, Prompts(plan.seed, TokenScale(4, 0), 1000)), 100))

    plan = StormPlan("http://127.0.0.1:1", seed=7, burst=10)
    assert visits(plan) == visits(plan) != visits(replace(plan, seed=8))
    assert len({visit.arrival_seconds for visit in visits(plan)}) == 10
    assert len({visit.leaver.query.prompt[0].content[:12] for visit in visits(plan)}) == 100
    lengths = {(visit.moment == "prefill", visit.leaver.query.characters) for visit in visits(plan)}
    assert lengths == {(True, 4000), (False, 160)}


@given(st.lists(st.floats(1e-5, 1e3), min_size=1))
def test_percentiles_are_within_a_hundredth(durations):
    histogram = Histogram()
    for seconds in durations:
        histogram.add(seconds)
    found, ordered = histogram.percentiles(), sorted(durations)
    assert (found.count, found.max) == (len(ordered), ordered[-1])
    assert found.p50 == pytest.approx(ordered[(len(ordered) - 1) // 2], rel=0.0101)
    assert found.p50 <= found.p90 <= found.p99 <= found.max
