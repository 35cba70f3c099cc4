"""True statuses in OpenAI's error shape, and a backend that raises or hangs."""

import signal
import subprocess
import sys

import httpx
import openai
import pytest
import trio

import killcord
from killcord.testing import ScriptedBackend
from support.engines import HI, Gate, assert_free, until
from support.serving import CHAT, COMPLETIONS, ENDPOINTS, serving

both_ways = pytest.mark.parametrize("stream", [True, False])


def error_of(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@both_ways
async def test_a_prompt_one_token_too_long_gets_400_with_both_numbers(stream):
    async with serving(ScriptedBackend(), ctx=100) as server:

        async def post(length):
            body = {"prompt": "x" * length, "stream": stream, "max_tokens": 32000}
            return await server.http.post(COMPLETIONS, json=body)

        for length in (100, 101):
            error = error_of(await post(length), 400)
            assert error["code"] == "context_length_exceeded"
            assert f"has {length} tokens" in error["message"]
            assert "is 100 tokens" in error["message"]
        assert '"finish_reason":"length","finish_cause":"context_full"' in (await post(99)).text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"grammar": 'root ::= "a"'}),
        (CHAT, {"modalities": ["text", "audio"]}),
        (CHAT, {"mirostat": 2}),
        (CHAT, {"max_completion_tokens": 0}),
        (CHAT, {"repetition_penalty": -1}),
        (CHAT, {"temperature": "hot"}),
        (CHAT, {"top_logprobs": 3}),
        (CHAT, {"top_logprobs": 21, "logprobs": True}),
        (CHAT, {"logit_bias": {"99999": 1}}),
        (CHAT, {"n": 10**30}),
        (CHAT, {"messages": None}),
        (COMPLETIONS, {"echo": True}),
        (COMPLETIONS, {"suffix": "tail"}),
        (COMPLETIONS, {"best_of": 3}),
        (COMPLETIONS, {"prompt": []}),
        (COMPLETIONS, {"prompt": [1, "a"]}),
        (COMPLETIONS, {"prompt": [{}]}),
        (COMPLETIONS, {"prompt": ["a"] * 3000}),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_cannot_be_honoured_is_refused_by_name(path, fields):
    name = next(iter(fields))
    async with serving(ScriptedBackend()) as server:
        error = error_of(
            await server.http.post(path, json=ENDPOINTS[path]("Hi") | {"stream": True} | fields), 400
        )
    assert error["param"] == name
    assert name in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"prompt": "\\ud83d"}', b'{"a": NaN}', b'{"a":' + b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
async def test_a_body_that_is_no_json_object_gets_400(body):
    async with serving(ScriptedBackend()) as server:
        assert "JSON" in error_of(await server.http.post(COMPLETIONS, content=body), 400)["message"]


async def test_unknown_paths_and_methods():
    async with serving(ScriptedBackend()) as server:
        assert error_of(await server.http.get("/v2/chat"), 404)["code"] == "not_found"
        response = await server.http.get(CHAT)
    error_of(response, 405)
    assert "POST" in response.headers["allow"]


@both_ways
async def test_a_full_queue_gets_429_with_retry_after(stream):
    async with (
        serving(ScriptedBackend(step_seconds=0.005), slots=1, queue=0) as server,
        server.engine.chat(HI),
    ):
        response = await server.chat(stream=stream)
    assert error_of(response, 429)["type"] == "rate_limit_error"
    assert int(response.headers["retry-after"]) >= 1


def failing_in_step(number):
    def fail(step):
        if len(backend.steps) == number:
            raise RuntimeError("kernel fault")

    backend = ScriptedBackend(step_seconds=0.005, before_step=fail)
    return backend


@both_ways
async def test_a_failure_before_any_output_is_a_500(stream):
    async with serving(backend := failing_in_step(1)) as server:
        assert "kernel fault" in error_of(await server.chat(stream=stream), 500)["message"]
        await assert_free(server.engine, backend)


async def test_a_failure_in_mid_stream_is_an_error_event_that_the_sdk_raises():
    async with serving(backend := failing_in_step(4)) as server, server.openai() as client:
        text = ""
        with pytest.raises(openai.APIError, match="kernel fault"):
            async for chunk in await client.chat.completions.create(model="any", messages=HI, stream=True):
                text += chunk.choices[0].delta.content
        assert len(text) == 3
        await assert_free(server.engine, backend)


async def test_a_hung_backend_turns_health_bad_until_it_returns():
    gate = Gate()
    async with serving(ScriptedBackend(before_step=gate), stall_seconds=0.1) as server:
        async with server.engine.chat(HI, max_tokens=3) as reply:
            await until(lambda: not server.engine.status().healthy)
            assert "stuck" in error_of(await server.http.get("/health"), 503)["message"]
            error_of(await server.chat(stream=True), 503)
            status = await server.status()
            assert (status["running"], status["healthy"]) == (1, False)
            with pytest.raises(killcord.EngineUnavailable, match="stuck"):
                await reply.collect()
            gate.open()
        await until(lambda: server.engine.status().healthy)
        assert (await server.chat(max_tokens=1)).status_code == 200


async def test_a_client_is_not_kept_waiting_for_a_hung_backend():
    gate = Gate()
    async with serving(ScriptedBackend(before_step=gate), stall_seconds=0.1) as server:
        assert "stuck" in error_of(await server.chat(), 503)["message"]
        gate.open()


async def test_a_slow_prefill_leaves_health_good():
    # Each step takes three times the stall limit, and the whole prompt fifteen times.
    backend = ScriptedBackend(token_seconds=0.005)
    async with serving(backend, stall_seconds=0.1) as server, server.engine.complete("x" * 320, max_tokens=1):
        while server.engine.status().totals.finished == 0:
            assert (await server.http.get("/health")).status_code == 200
            await trio.sleep(0.02)


HUNG_SERVER = """
import sys, threading, killcord
from killcord.testing import ScriptedBackend
from killcord_server import cli, serve_command
backend = ScriptedBackend(before_step=lambda step: threading.Event().wait())
async def fetch_model(model, report, with_head): return killcord.LocalModel(model, None)
serve_command.fetch_model = fetch_model
serve_command.open_engine = lambda model, **settings: killcord.open_engine(backend, **settings)
sys.argv = ["killcord", "serve", "scripted", "--port", "0", "--drain-seconds", "1"]
cli.main()
"""


def test_sigterm_ends_a_process_whose_backend_hangs():
    with subprocess.Popen([sys.executable, "-c", HUNG_SERVER], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving on")).split()[2]
            with httpx.stream(
                "POST", url + CHAT, json={"messages": HI, "stream": True}, timeout=20
            ) as response:
                process.send_signal(signal.SIGTERM)
                assert b"the engine was closed" in response.read()
            assert process.wait(20) == 0
        finally:
            process.kill()
