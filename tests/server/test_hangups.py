"""Clients that leave, over real sockets."""

import itertools
import logging
import random
import sys
from contextlib import suppress

import psutil
import pytest
import trio
import trio.testing

from killcord.testing import ScriptedBackend
from killcord_server.settings import Limits
from support.clients import WAYS_TO_LEAVE, Http2, Leaver, connect, http1_request, vanish
from support.engines import HI, Gate, assert_free, collect, load, until
from support.serving import CHAT, ENDPOINTS, serving, streamed_text

LONG_STREAM = {"messages": HI, "stream": True, "max_tokens": 30_000}


def tasks_and_descriptors():
    return trio.lowlevel.current_statistics().tasks_living, psutil.Process().num_fds()


def totals(server):
    return server.engine.status().totals


async def test_two_hundred_hang_ups_leave_a_neighbour_unharmed():
    chance = random.Random(1)
    backend = ScriptedBackend(step_seconds=0.001)
    async with serving(backend) as server, server.http.stream("POST", CHAT, json=LONG_STREAM) as neighbour:
        parts = neighbour.aiter_text()
        heard = await anext(parts)
        for round_ in range(200):
            client = await Leaver.send(server.port, WAYS_TO_LEAVE[round_ % 4], CHAT, LONG_STREAM)
            await until(lambda: sum(load(server.engine)) == 2)
            await trio.sleep(chance.uniform(0, 0.01))
            await client.leave()
            await until(lambda: load(server.engine) == (1, 0))
            await client.close()
            heard += await anext(parts)
        await parts.aclose()
        await neighbour.aclose()
        await assert_free(server.engine, backend)
        text = streamed_text(heard.rpartition("\n\n")[0])
        assert len(text) > 200
        assert text == (await collect(server.engine.chat(HI, max_tokens=len(text)))).text
        assert totals(server).cancelled == 201


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
@pytest.mark.parametrize("path", ENDPOINTS)
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "h2_unstreamed"])
@pytest.mark.parametrize("prompt", ["Hi", "word " * 4000], ids=["h1_decode", "h3_prefill"])
async def test_no_step_follows_the_one_that_was_running(way, path, stream, prompt):
    gate = Gate(after=3)
    backend = ScriptedBackend(before_step=gate)
    async with serving(backend) as server:
        client = await Leaver.send(server.port, way, path, ENDPOINTS[path](prompt) | {"stream": stream})
        await gate.reached()
        await client.leave()
        await until(lambda: totals(server).cancelled == 1)
        assert load(server.engine) == (1, 0)  # true load: the step still holds the slot
        gate.open()
        await until(lambda: load(server.engine) == (0, 0))
        assert len(backend.steps) == 4
        await assert_free(server.engine, backend)
        await client.close()


@pytest.mark.parametrize("way", WAYS_TO_LEAVE)
@pytest.mark.parametrize("path", ENDPOINTS)
async def test_queued_requests_leave_at_once_with_nothing_computed(way, path):
    gate = Gate(after=1)
    backend = ScriptedBackend(before_step=gate)
    async with serving(backend, slots=1) as server:
        async with server.engine.complete("busy", max_tokens=5) as busy:
            await gate.reached()
            bodies = [ENDPOINTS[path]("Hi") | {"stream": index % 2 == 0} for index in range(5)]
            clients = [await Leaver.send(server.port, way, path, body) for body in bodies]
            await until(lambda: load(server.engine) == (1, 5))
            for client in clients:
                await client.leave()
            await until(lambda: load(server.engine) == (1, 0))
            gate.open()
            await busy.collect()
        assert totals(server).prompt_tokens == len("busy")
        await assert_free(server.engine, backend)
        for client in clients:
            await client.close()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    "extra",
    [b"\r\n", http1_request(CHAT, LONG_STREAM), b"\0junk", b"x" * 3_000_000],
    ids=["crlf", "second request", "junk", "megabytes"],
)
async def test_bytes_after_the_request_do_not_hide_a_hang_up(extra, together, stream):
    backend = ScriptedBackend(step_seconds=0.005)
    async with serving(backend) as server:
        await trio.testing.wait_all_tasks_blocked()
        before = tasks_and_descriptors()
        request = http1_request(CHAT, LONG_STREAM | {"stream": stream})
        async with await connect(server.port) as client:
            await client.send_all(request + extra if together else request)
            await until(lambda: load(server.engine) == (1, 0))
            await client.send_all(b"" if together else extra)
            await trio.sleep(0.02)
        await assert_free(server.engine, backend)
        await until(lambda: tasks_and_descriptors() == before)


async def test_a_client_that_leaves_in_mid_upload_costs_nothing(caplog):
    caplog.set_level(logging.INFO, "killcord")
    backend = ScriptedBackend()
    async with serving(backend) as server:
        async with await connect(server.port) as client:
            await client.send_all(http1_request(CHAT, LONG_STREAM)[:-10])
            await trio.sleep(0.05)
        await until(lambda: "outcome=cancelled cause=not_yet_queued" in caplog.text)
    assert not backend.steps


async def test_a_client_that_never_reads_is_dropped_at_the_deadline():
    backend = ScriptedBackend(["x" * 200] * 30_000, step_seconds=0.002)
    async with serving(backend, Limits(send_seconds=1)) as server, await connect(server.port, 4096) as client:
        await client.send_all(http1_request(CHAT, LONG_STREAM))
        await until(lambda: totals(server).generated_tokens > 200)
        assert (await server.chat(max_tokens=20)).json()["usage"]["completion_tokens"] == 20
        await until(lambda: totals(server).cancelled == 1)
        await assert_free(server.engine, backend)


async def test_an_http2_stream_that_gets_no_window_is_reset_and_its_sibling_lives():
    backend = ScriptedBackend(["x" * 200] * 30_000, step_seconds=0.002)
    async with serving(backend, Limits(send_seconds=0.5)) as server, await connect(server.port) as stream:
        client = Http2(stream)
        starved, sibling = await client.post(CHAT, LONG_STREAM), await client.post(CHAT, LONG_STREAM)
        client.starved.add(starved)
        await client.read_until(lambda: starved in client.was_reset)
        await until(lambda: load(server.engine) == (1, 0))
        heard = len(client.bodies[sibling])
        await client.read_until(lambda: len(client.bodies[sibling]) > heard + 100_000)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket filters")
@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_vanishes_is_dropped_at_the_deadline(stream):
    backend = ScriptedBackend(step_seconds=0.01)
    async with serving(backend, Limits(send_seconds=1)) as server, await connect(server.port) as client:
        await client.send_all(http1_request(CHAT, LONG_STREAM | {"stream": stream}))
        await until(lambda: load(server.engine) == (1, 0))
        vanish(client)
        await assert_free(server.engine, backend)
        assert totals(server).cancelled == 1


async def test_a_slow_but_steady_reader_is_not_dropped():
    backend = ScriptedBackend(["x" * 4000] * 500)
    async with (
        serving(backend, Limits(send_seconds=1)) as server,
        await connect(server.port, 2**16) as client,
    ):
        await client.send_all(http1_request(CHAT, {"messages": HI}))
        received = b""
        while not received.endswith(b"}}"):
            await trio.sleep(0.03)
            received += await anext(client)
        assert received.count(b"x" * 4000) == 500


async def test_the_books_balance_after_a_thousand_mixed_requests(caplog):
    caplog.set_level(logging.INFO, "killcord.request")
    chance = random.Random(11)
    statuses, steps = [], itertools.count(1)

    def fail_now_and_then(step):
        if next(steps) % 200 == 0:
            raise RuntimeError("a scripted fault")

    async def one_client():
        for _ in range(50):
            kind = chance.choice(["success", "refusal", "hang-up", "time-out"])
            stream = chance.random() < 0.5
            if kind == "success":
                statuses.append((await server.chat(max_tokens=5, stream=stream)).status_code)
            elif kind == "refusal":
                statuses.append((await server.chat(temperature=-1, stream=stream)).status_code)
            elif kind == "time-out":
                with trio.move_on_after(chance.uniform(0.02, 0.06)):
                    await server.chat(stream=stream)
            else:
                body = LONG_STREAM | {"stream": stream}
                client = await Leaver.send(server.port, chance.choice(WAYS_TO_LEAVE), CHAT, body)
                await trio.sleep(chance.uniform(0, 0.03))
                with suppress(trio.BrokenResourceError):
                    await client.leave()
                await client.close()

    backend = ScriptedBackend(step_seconds=0.002, before_step=fail_now_and_then)
    async with serving(backend, slots=4, queue=6) as server:
        await trio.testing.wait_all_tasks_blocked()
        before = tasks_and_descriptors()
        async with trio.open_nursery() as clients:
            for _ in range(20):
                clients.start_soon(one_client)
        await until(lambda: load(server.engine) == (0, 0))
        status = await server.status()
        await server.http.aclose()
        await until(lambda: tasks_and_descriptors() <= before)

    counts = status["totals"]
    assert (status["running"], status["waiting"]) == (0, 0)
    assert counts["started"] == counts["finished"] + counts["cancelled"] + counts["failed"]
    assert min(counts["finished"], counts["cancelled"], counts["failed"]) > 0
    assert {200, 400, 429} <= set(statuses) <= {200, 400, 429, 500}
    assert sum("prompt_tokens=" in line for line in caplog.messages) == counts["started"]
    assert not [record for record in caplog.records if record.name == "killcord.http"]
