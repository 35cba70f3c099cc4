"""Ids, deadlines, metrics, several models, unloading and draining."""

import signal
import threading
import time

import httpx
import psutil
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

import killcord
from killcord.testing import ScriptedBackend
from killcord_server.settings import Limits
from support.clients import connect, http1_request
from support.engines import HI, Gate, assert_free, load, until
from support.processes import REAL, SCRIPTED, server_process
from support.serving import CHAT, ENDPOINTS, events_of, serving

STREAM = {"messages": HI, "stream": True}


async def test_every_reply_has_an_id_which_a_client_may_choose():
    async with serving(ScriptedBackend("ok")) as server:
        response = await server.chat()
        assert response.json()["id"] == "chatcmpl-" + response.headers["x-request-id"]
        assert (await server.http.get("/nowhere")).headers["request-id"]
        for given, kept in (("trace-1.2", True), ("a b=forged", False)):
            response = await server.http.post(CHAT, json={"messages": HI}, headers={"x-request-id": given})
            assert (response.headers["x-request-id"] == given) == kept


@pytest.mark.parametrize("path", ENDPOINTS)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("how", ["by id", "by deadline"])
async def test_a_request_can_be_ended_without_a_hang_up(path, stream, how):
    async def cancel():
        await until(lambda: server.engine.status().totals.generated_tokens > 3)
        assert (await server.http.post("/requests/mine/cancel")).json() == {"id": "mine", "cancelled": True}

    backend = ScriptedBackend(step_seconds=0.005)
    async with serving(backend) as server, trio.open_nursery() as nursery:
        if how == "by id":
            nursery.start_soon(cancel)
        headers = {"x-request-id": "mine"} if how == "by id" else {"x-request-timeout": "0.5"}
        response = await server.http.post(
            path, json=ENDPOINTS[path]("Hi") | {"stream": stream}, headers=headers
        )
        assert response.status_code == (200 if stream else 499 if how == "by id" else 504)
        assert ("cancelled by its id" if how == "by id" else "X-Request-Timeout") in response.text
        await assert_free(server.engine, backend)
        assert (await server.http.post("/requests/mine/cancel")).status_code == 404


async def test_the_id_in_a_replys_body_cancels_it_too():
    async with serving(ScriptedBackend(step_seconds=0.005)) as server:
        async with server.http.stream("POST", CHAT, json=STREAM) as response:
            parts = response.aiter_text()
            reply_id = events_of((await anext(parts)).partition("\n\n")[0])[0]["id"]
            assert (await server.http.post(f"/requests/{reply_id}/cancel")).status_code == 200
            assert "cancelled" in "".join([part async for part in parts])


async def test_a_deadline_frees_the_slot_of_a_client_that_does_not_read():
    backend = ScriptedBackend(["x" * 2000] * 30_000, step_seconds=0.002)
    request = http1_request(CHAT, STREAM | {"max_tokens": 30_000})
    async with serving(backend) as server, await connect(server.port, 4096) as client:
        await client.send_all(request.replace(b"Host:", b"X-Request-Timeout: 0.5\r\nHost:"))
        await until(lambda: server.engine.status().totals.cancelled == 1)
        await assert_free(server.engine, backend)


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan"])
async def test_a_bad_deadline_is_refused(seconds):
    async with serving(ScriptedBackend()) as server:
        response = await server.http.post(CHAT, json=STREAM, headers={"x-request-timeout": seconds})
    assert (response.status_code, "X-Request-Timeout" in response.text) == (400, True)


async def test_metrics_follow_live_state():
    async def metrics():
        families = text_string_to_metric_families((await server.http.get("/metrics")).text)
        samples = [sample for family in families for sample in family.samples]
        return {(s.name.removeprefix("killcord_"), s.labels.get("cause")): s.value for s in samples}

    async with serving(ScriptedBackend(step_seconds=0.002)) as server:
        for _ in range(2):
            await server.chat(max_tokens=5)
        await server.chat(temperature=-1)
        async with server.http.stream("POST", CHAT, json=STREAM):
            during = await metrics()
        await until(lambda: load(server.engine) == (0, 0) and not server.service.controls)
        after = await metrics()
    assert (during["running", None], after["running", None], after["waiting", None]) == (1, 0, 0)
    assert during["kv_running_tokens", None] > after["kv_running_tokens", None] == 0
    assert [after["requests_total", cause] for cause in ("max_tokens", "left", "invalid_request")] == [
        2,
        1,
        1,
    ]
    assert (after["first_token_seconds_count", None], after["cancel_to_free_seconds_count", None]) == (3, 1)
    assert after["token_gap_seconds_count", None] >= 8
    assert after["cached_tokens_total", None] == 2 * 20


async def states(server):
    return {model["name"]: model["state"] for model in (await server.status())["models"]}


async def test_several_models_are_picked_by_name_and_loaded_on_first_use():
    async with serving(ScriptedBackend("one"), others={"org/two": ScriptedBackend("two")}) as server:
        async with server.openai() as client:
            assert [model.id async for model in client.models.list()] == ["scripted", "org/two"]
        assert await states(server) == {"scripted": "loaded", "org/two": "unloaded"}
        reply = (await server.chat(model="org/two")).json()
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("org/two", "two")
        for path in (CHAT, "/models/load", "/models/unload"):
            response = await server.http.post(path, json={"model": "/etc/passwd", "messages": HI})
            assert (response.status_code, "scripted, org/two" in response.text) == (404, True)

        assert (await server.http.post("/models/unload", json={"model": "org/two"})).status_code == 200
        status = await server.status()
        assert (status["models"][1]["state"], status["totals"]["finished"]) == ("unloaded", 1)
        assert (await server.http.post("/models/load", json={"model": "org/two"})).status_code == 200
        assert await states(server) == {"scripted": "loaded", "org/two": "loaded"}


async def test_a_model_that_fails_to_load_costs_the_others_nothing(tmp_path):
    async with serving(ScriptedBackend("ok"), others={"broken": tmp_path / "gone.gguf"}) as server:
        response = await server.chat(model="broken")
        assert (response.status_code, str(tmp_path) in response.text) == (503, False)
        assert (await server.chat(model="scripted")).status_code == 200
        assert (await states(server))["broken"] == "failed"


async def test_an_idle_model_is_unloaded_but_not_under_a_request():
    backend = ScriptedBackend(step_seconds=0.01)
    async with serving(backend, Limits(idle_unload_seconds=0.2)) as server:
        assert (await server.chat(max_tokens=50)).json()["usage"]["completion_tokens"] == 50
        await until(lambda: backend.closed)
        assert (await server.http.get("/health")).status_code == 200
        assert (await server.chat(max_tokens=1)).status_code == 200


async def test_unload_says_what_remains_for_as_long_as_it_does():
    gate = Gate()
    async with serving(backend := ScriptedBackend(before_step=gate), Limits(unload_seconds=0.2)) as server:
        async with server.engine.chat(HI):
            await gate.reached()
            for _ in range(2):
                response = await server.http.post("/models/unload")
                assert (response.status_code, "thread is still running" in response.text) == (503, True)
            assert (await server.chat()).status_code == (await server.http.get("/health")).status_code == 503
            assert ((await server.status())["running"], backend.closed) == (1, False)
            gate.open()
            await until(lambda: server.service.models.all[0].state == "unloaded")
        assert ((await server.http.post("/models/unload")).status_code, backend.closed) == (200, True)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory maps")
def test_unload_ends_requests_unmaps_the_file_and_leaves_memory_level(smollm):
    with (
        server_process(*REAL, smollm, "--kv-tokens", 4096) as (process, url),
        httpx.Client(base_url=url, timeout=60) as http,
    ):
        server, resident, threads = psutil.Process(process.pid), [], []

        def is_mapped():
            return any(region.path == str(smollm) for region in server.memory_maps())

        for _ in range(20):
            assert http.post("/models/load").status_code == 200
            with http.stream("POST", CHAT, json=STREAM | {"ignore_eos": True}) as endless:
                assert is_mapped()
                assert http.post("/models/unload").status_code == 200
                assert not is_mapped()
                assert "error" in events_of(endless.read().decode())[-1]
            resident.append(server.memory_info().rss)
            threads.append(server.num_threads())
    assert max(resident[10:]) < 1.05 * max(resident[2:6])
    assert max(resident) < smollm.stat().st_size
    assert min(threads[10:]) <= max(threads[:3])


async def test_unloaded_means_that_the_thread_has_ended():
    async with killcord.open_engine(ScriptedBackend()) as engine:
        assert not engine.unloaded
    assert engine.unloaded
    assert "killcord-worker" not in {thread.name for thread in threading.enumerate()}


def wait_for_bad_health(url):
    deadline = time.monotonic() + 10
    while httpx.get(url + "/health").status_code != 503:
        assert time.monotonic() < deadline


def test_sigterm_turns_health_bad_lets_short_requests_finish_and_then_cancels():
    with (
        server_process(*SCRIPTED, "babbles", "--drain-seconds", 4) as (process, url),
        httpx.Client(base_url=url) as http,
    ):
        with (
            http.stream("POST", CHAT, json=STREAM | {"max_tokens": 300}) as short,
            http.stream("POST", CHAT, json=STREAM | {"max_tokens": 30_000}) as endless,
        ):
            process.send_signal(signal.SIGTERM)
            wait_for_bad_health(url)
            assert {http.post(path, json=STREAM).status_code for path in (CHAT, "/models/load")} == {503}
            assert events_of(short.read().decode())[-1] == "[DONE]"
            assert events_of(endless.read().decode())[-1]["error"]["code"] == "unavailable"
        assert process.wait(20) == 0


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_ends_it_at_once(second):
    with server_process(*SCRIPTED, "babbles", "--drain-seconds", 600) as (process, url):
        with httpx.stream("POST", url + CHAT, json=STREAM | {"max_tokens": 30_000}):
            process.send_signal(signal.SIGTERM)
            wait_for_bad_health(url)
            process.send_signal(second)
            assert process.wait(20) == -second
