"""HTTP/1.1 and HTTP/2 themselves: what one request does must not harm another."""

import json

import pytest
import trio

from killcord.testing import ScriptedBackend
from killcord_server.http.access import Access
from killcord_server.settings import Limits
from support.clients import Http2, connect, http1_request, read_until
from support.engines import HI, load, until
from support.serving import CHAT, serving, streamed_text

SHORT = {"messages": HI, "max_tokens": 3}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def closed_by_server(stream):
    with trio.fail_after(10):
        return b"".join([data async for data in stream])


async def test_pipelined_requests_and_stray_line_breaks_are_answered_in_order():
    async with serving(ScriptedBackend("abc")) as server, await connect(server.port) as client:
        await client.send_all(http1_request(CHAT, SHORT) + b"\r\n" + HEALTH + b"\r\n")
        answers = await read_until(client, b'"ok"')
        await client.send_all(HEALTH)
        answers += await read_until(client, b'"ok"')
    assert answers.count(b"HTTP/1.1 ") == answers.count(b"HTTP/1.1 200") == 3
    assert answers.index(b'"abc"') < answers.index(b'"ok"')


@pytest.mark.parametrize(
    "opening", [b"", b"GET /hea", http1_request(CHAT, SHORT | {"stream": True})], ids=len
)
async def test_an_idle_connection_is_closed(opening):
    async with serving(ScriptedBackend(), Limits(idle_seconds=0.2)) as server:
        async with await connect(server.port) as client:
            await client.send_all(opening)
            assert (b"[DONE]" in await closed_by_server(client)) == opening.startswith(b"POST")


@pytest.mark.parametrize("resets", [False, True])
async def test_an_idle_http2_connection_is_closed(resets):
    async with serving(ScriptedBackend(step_seconds=0.01), Limits(idle_seconds=0.2)) as server:
        async with await connect(server.port) as stream:
            client = Http2(stream)
            await client.flush()
            if resets:
                await client.reset(await client.post(CHAT, {"messages": HI}))
            assert await closed_by_server(stream)


async def test_a_stream_outlasts_every_deadline():
    limits = Limits(idle_seconds=0.2, upload_seconds=0.2, send_seconds=0.2)
    async with serving(ScriptedBackend(step_seconds=0.01), limits) as server:
        assert len(streamed_text((await server.chat(max_tokens=80, stream=True)).text)) == 80


async def test_an_upload_that_stalls_gets_408():
    async with serving(ScriptedBackend(), Limits(upload_seconds=0.1)) as server:
        async with await connect(server.port) as client:
            await client.send_all(http1_request(CHAT, SHORT)[:-5])
            assert (await closed_by_server(client)).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_gets_413_though_it_is_still_being_sent(chunked):
    async def parts():
        for _ in range(20):
            yield b" " * 2**20

    async with serving(ScriptedBackend()) as server:
        response = await server.http.post(CHAT, content=parts() if chunked else b" " * 20 * 2**20)
    assert response.status_code == 413
    assert "16777216 bytes" in response.json()["error"]["message"]


@pytest.mark.parametrize("expect", [b"", b"Expect: 100-continue\r\n"])
@pytest.mark.parametrize(
    ("line", "key", "length", "status"),
    [
        (b"POST /v1/completions", b"wrong", 10, b"401"),
        (b"POST /nowhere", b"key", 10, b"404"),
        (b"POST /status", b"key", 10, b"405"),
        (b"POST /v1/completions", b"key", 2**30, b"413"),
        (b"GET /health", b"key", 10, b"200"),
    ],
)
async def test_an_answer_ahead_of_the_body_says_that_the_connection_closes(line, key, length, status, expect):
    headers = b"Host: localhost\r\nX-Api-Key: %b\r\nContent-Length: %d\r\n%b" % (key, length, expect)
    async with serving(ScriptedBackend(), access=Access(keys=["key"])) as server:
        async with await connect(server.port) as client:
            await client.send_all(b"%b HTTP/1.1\r\n%b\r\n" % (line, headers))
            answer = (await closed_by_server(client)).lower()
    assert answer.rpartition(b"http/1.1 ")[2].startswith(status)
    assert b"\r\nconnection: close\r\n" in answer


@pytest.mark.parametrize("size", [10, 3_000_000])
async def test_a_client_that_reuses_connections_never_trips_over_an_early_answer(size):
    async with serving(ScriptedBackend("ok")) as server:
        for _ in range(20):
            assert (await server.http.post("/nowhere", content=b" " * size)).status_code == 404
            served = await server.chat()
            assert (served.status_code, served.headers.get("connection")) == (200, None)


@pytest.mark.parametrize(
    ("target", "status"),
    [(b"http://localhost/health", b"200"), (b"http://[/none", b"404"), (b"?query", b"200")],
)
async def test_a_target_is_routed_by_its_path_alone(target, status):
    async with serving(ScriptedBackend()) as server, await connect(server.port) as client:
        await client.send_all(HEALTH.replace(b"/health", target))
        assert (await read_until(client, b"\r\n")).split()[1] == status


async def test_bytes_behind_a_last_request_do_not_fail_it():
    request = http1_request(CHAT, SHORT).replace(b"Host:", b"Connection: close\r\nHost:")
    async with serving(ScriptedBackend("abc")) as server, await connect(server.port) as client:
        await client.send_all(request + b"\r\n")
        assert b'"abc"' in await closed_by_server(client)


@pytest.mark.parametrize(
    "garbage",
    [
        b"\x16\x03\x01\x02\x00\r\n\r\n",
        "GET /é HTTP/1.1\r\nHost: localhost\r\n\r\n".encode(),
        b"GET /?\xff HTTP/1.1\r\nHost: \xff\r\n\r\n",
        b"GET /%ff%00 HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"GET /socket HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\nHTTP2-Settings: ?\r\n\r\n\0\0\0\0\0\0\0\0\0",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0" * 50,
    ],
)
async def test_garbage_ends_only_its_own_connection(garbage):
    async with serving(ScriptedBackend(), Limits(idle_seconds=0.2)) as server:
        async with await connect(server.port) as client:
            await client.send_all(garbage)
            assert not (await closed_by_server(client)).startswith((b"HTTP/1.1 2", b"HTTP/1.1 5"))
        assert (await server.chat(max_tokens=1)).status_code == 200


async def test_http2_siblings_outlive_early_answers_odd_paths_and_a_thousand_resets():
    async with serving(ScriptedBackend(step_seconds=0.003)) as server, await connect(server.port) as stream:
        client = Http2(stream)
        sibling = await client.post(CHAT, {"messages": HI, "stream": True, "max_tokens": 30_000})

        early = await client.begin("/nowhere")
        assert (await client.answer(early))[0] == 404
        await client.send_body(early, b"late" * 50_000)
        assert (await client.answer(await client.begin("/é", "GET")))[0] == 404
        assert (await client.answer(await client.begin(CHAT, "É")))[0] == 405
        for _ in range(1100):
            await client.reset(await client.begin(CHAT))

        status, body = await client.answer(await client.post(CHAT, SHORT))
        assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 3)
        heard = len(client.bodies[sibling])
        await client.read_until(lambda: len(client.bodies[sibling]) > heard + 2000)
        assert load(server.engine) == (1, 0)


async def test_a_crowd_connects_at_once():
    async def ask():
        async with await connect(server.port) as client:
            await client.send_all(HEALTH)
            answers.append(await read_until(client, b'"ok"'))

    answers = []
    async with serving(ScriptedBackend()) as server, trio.open_nursery() as crowd:
        for _ in range(300):
            crowd.start_soon(ask)
    assert len(answers) == 300


async def test_stopping_tells_open_requests_why():
    async def ask(stream):
        responses[stream] = await server.chat(stream=stream)

    responses = {}
    async with serving(ScriptedBackend(step_seconds=0.01)) as server, trio.open_nursery() as clients:
        clients.start_soon(ask, True)
        clients.start_soon(ask, False)
        await until(lambda: [r.generated_tokens > 2 for r in server.engine.status().requests] == [True, True])
        server.stop.set()
    assert responses[False].status_code == 503
    assert "the engine was closed" in responses[True].text
    assert "[DONE]" not in responses[True].text
