"""Keys, foreign pages, TLS and the limits on connections and bodies."""

import itertools
import json
import os
import ssl
import subprocess

import anthropic
import httpx
import openai
import pytest
import trio
import trustme

from killcord.testing import ScriptedBackend
from killcord_server.http.access import Access
from killcord_server.http.routes import build_app
from killcord_server.http.uploads import UploadBudget
from killcord_server.settings import Limits
from support.clients import Http2, connect, http1_request, read_until
from support.engines import HI, load, until, user
from support.processes import SCRIPTED, server_process
from support.serving import CHAT, events_of, serving

KEYS = Access(keys=["first-key", "c2Vjb25k=x=="])
STREAM = {"messages": HI, "stream": True}


async def test_every_path_but_health_needs_a_key():
    async with serving(ScriptedBackend(), access=KEYS) as server:
        rules = build_app(server.service, KEYS, UploadBudget(0)).url_map.iter_rules()
        paths = [("POST" if "POST" in rule.methods else "GET", rule.rule) for rule in rules]
        assert len(paths) > 15
        for method, path in [*paths, ("GET", "/nowhere")]:
            for headers in (
                {},
                {"authorization": "Bearer wrong"},
                {"x-api-key": "first-ke"},
                {"x-api-key": b"\xff"},
            ):
                response = await server.http.request(method, path, headers=headers)
                assert response.status_code == (200 if path == "/health" else 401), path


@pytest.mark.parametrize("key", KEYS.keys)
async def test_both_sdks_and_a_browser_get_in_with_a_key(key):
    async with serving(ScriptedBackend("ok"), access=KEYS) as server:
        async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key=key) as client:
            assert (await client.chat.completions.create(model="m", messages=HI)).choices[
                0
            ].message.content == "ok"
        async with anthropic.AsyncAnthropic(base_url=server.url, api_key=key) as client:
            assert (await client.messages.create(model="m", messages=HI, max_tokens=9)).content[
                0
            ].text == "ok"
            with pytest.raises(anthropic.AuthenticationError):
                await client.with_options(api_key="wrong").messages.create(
                    model="m", messages=HI, max_tokens=9
                )
        assert (await server.http.get("/")).headers["www-authenticate"].startswith("Basic")
        assert (await server.http.get("/", auth=("anyone", key))).status_code == 200


async def test_each_key_has_its_own_cache_and_cancels_only_its_own_requests():
    first, second = ({"x-api-key": key} for key in KEYS.keys)
    async with serving(ScriptedBackend(step_seconds=0.002), access=KEYS) as server:

        async def cached(headers):
            body = {"messages": user("secret " * 50), "max_tokens": 1}
            usage = (await server.http.post(CHAT, json=body, headers=headers)).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > 0

        assert [await cached(headers) for headers in (first, second, first)] == [False, False, True]
        async with server.http.stream(
            "POST", CHAT, json={"messages": HI, "stream": True}, headers=first
        ) as stream:
            path = f"/requests/{stream.headers['x-request-id']}/cancel"
            assert (await server.http.post(path, headers=second)).status_code == 404
            assert load(server.engine) == (1, 0)
            assert (await server.http.post(path, headers=first)).status_code == 200


@pytest.mark.parametrize(
    ("access", "may"),
    [
        (Access(), True),
        (Access(keys=["mine"]), True),
        (Access(keys=["mine", "mine"]), True),
        (Access(operator_keys=["mine"]), True),
        (Access(keys=["theirs"], operator_keys=["mine"]), True),
        (Access(keys=["theirs", "mine"], operator_keys=["mine"]), True),
        (Access(keys=["theirs", "mine"]), False),
        (Access(keys=["mine"], operator_keys=["theirs"]), False),
    ],
)
@pytest.mark.parametrize(("path", "refusal"), [("/models/unload", 403), ("/requests/victim/cancel", 404)])
async def test_only_an_operator_or_the_only_key_ends_others_requests(access, may, path, refusal):
    headers = {"x-api-key": "theirs" if "theirs" in access.all_keys else "mine", "x-request-id": "victim"}
    async with serving(ScriptedBackend(step_seconds=0.002), access=access) as server:
        async with server.http.stream("POST", CHAT, json=STREAM, headers=headers) as victim:
            response = await server.http.post(path, headers={"x-api-key": "mine"})
            assert response.status_code == (200 if may else refusal)
            assert ("--operator-key" in response.text) == (response.status_code == 403)
            if may:
                assert "error" in events_of((await victim.aread()).decode())[-1]
            else:
                assert load(server.engine) == (1, 0)


async def test_an_operator_who_cancels_its_own_request_spares_others_with_the_same_id():
    theirs, mine = ({"x-api-key": key, "x-request-id": "1"} for key in ("theirs", "mine"))
    access = Access(keys=["theirs"], operator_keys=["mine"])
    async with (
        serving(ScriptedBackend(step_seconds=0.002), access=access) as server,
        server.http.stream("POST", CHAT, json=STREAM, headers=theirs),
        server.http.stream("POST", CHAT, json=STREAM, headers=mine) as own,
    ):
        await server.http.post("/requests/1/cancel", headers=mine)
        assert b"cancelled" in await own.aread()
        assert server.engine.status().totals.cancelled == 1


def test_operator_keys_come_from_a_variable_and_a_file_and_close_the_server_to_others(tmp_path, monkeypatch):
    monkeypatch.setenv("KILLCORD_OPERATOR_KEY", "one two")
    (tmp_path / "operators").write_text("three # a comment")
    with server_process(*SCRIPTED, "babbles", "--operator-key-file", tmp_path / "operators") as (_, url):
        for key, status in {"one": 200, "two": 200, "three": 200, "four": 401}.items():
            assert httpx.post(url + "/models/unload", headers={"x-api-key": key}).status_code == status


ODD_VALUES = [
    *(b"Basic " + rest for rest in ("é".encode(), b"/w==", b"=", b"")),
    *(b"", b"\xff", b"\x01", b"\x7f", b"a\x85", b"a\xa0", b"\xb2", b"a..b", b"xn--", b"[", b'a b="'),
    *(b"-1", b"1e999", b"9" * 5000, b"a" * 70 + b".b", b"http://\xe9", b"websocket", b"100-continue"),
]


@pytest.mark.parametrize("access", [Access(origins=["*"]), Access(keys=["key"], origins=["*"])])
@pytest.mark.parametrize(
    "name",
    [
        *("authorization", "x-api-key", "host", "origin", "access-control-request-headers", "cookie"),
        *("content-length", "content-type", "transfer-encoding", "expect", "upgrade", "connection"),
        *("x-request-id", "x-request-timeout"),
    ],
)
async def test_no_header_value_is_the_servers_fault(access, name, caplog):
    body = b'{"prompt": "a", "max_tokens": 1}'
    usual = {"host": b"localhost", "origin": b"http://a", "content-length": b"%d" % len(body)}
    async with serving(ScriptedBackend(), access=access) as server:
        for method, value in itertools.product((b"POST", b"OPTIONS"), ODD_VALUES):
            lines = [b"%b: %b\r\n" % (key.encode(), text) for key, text in (usual | {name: value}).items()]
            async with await connect(server.port) as client:
                await client.send_all(
                    b"%b /v1/completions HTTP/1.1\r\n%b\r\n%b" % (method, b"".join(lines), body)
                )
                status = int((await read_until(client, b"\r\n")).split()[1])
            assert status < 500 or (name, status) == ("transfer-encoding", 501), value
    assert not caplog.records


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8080"}, 200),
        ({"host": "[::1]:8080"}, 200),
        ({"host": "killcord:8080"}, 200),
        ({"host": "LLM.example.org"}, 200),
        ({"host": "rebound.example.com:8080"}, 403),
        ({"host": "localhost.example.com"}, 403),
        ({"host": "rebound.example.com", "origin": "http://rebound.example.com"}, 403),
        ({"host": "["}, 403),
        ({"host": "localhost:8080", "origin": "http://localhost:8080"}, 200),
        ({"host": "localhost:8080", "origin": "http://localhost:3000"}, 403),
        ({"origin": "https://page.example.com", "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
    ],
    ids=str,
)
async def test_without_a_key_a_foreign_page_is_kept_out(headers, status):
    backend = ScriptedBackend("ok")
    async with serving(backend, access=Access(hosts=["llm.example.org:8080"])) as server:
        response = await server.http.post(CHAT, json={"messages": HI}, headers=headers)
    assert (response.status_code, bool(backend.steps)) == (status, status == 200)
    assert "access-control-allow-origin" not in response.headers


async def test_cors_is_for_the_origins_named():
    access = Access(keys=["key"], origins=["https://app.example.org/"])
    async with serving(ScriptedBackend("ok"), access=access) as server:
        origin = {"origin": "https://app.example.org"}
        preflight = await server.http.options(
            CHAT, headers=origin | {"access-control-request-headers": "x-api-key"}
        )
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
            200,
            "x-api-key",
        )
        for key, status in (("key", 200), ("wrong", 401)):
            response = await server.http.post(
                CHAT, json={"messages": HI}, headers=origin | {"x-api-key": key}
            )
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (
                status,
                origin["origin"],
            )
        assert (
            await server.http.options(CHAT, headers={"origin": "https://other.example.org"})
        ).status_code == 403


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"KILLCORD_HOST": "0.0.0.0"}, "--api-key"),
        ({"KILLCORD_API_KEY": ""}, "API key is empty"),
        ({"KILLCORD_OPERATOR_KEY": ""}, "operator key is empty"),
    ],
)
def test_a_server_does_not_start_open_by_mistake(variables, complaint):
    command = [*SCRIPTED, "babbles", "--port", "0"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert complaint in done.stderr


async def test_tls_with_both_protocols_and_a_key_file_as_notepad_saves_it(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (tmp_path / "keys.txt").write_text("# ours\r\n\r\n key-one # a comment\r\nkey,two", encoding="utf-8-sig")
    flags = ["--tls-cert", tmp_path / "server.pem", "--api-key-file", tmp_path / "keys.txt"]
    with server_process(*SCRIPTED, "babbles", *flags) as (_, url):
        for http2, key in ((False, "key-one"), (True, "key,two")):
            authority.configure_trust(trust := ssl.create_default_context())
            async with httpx.AsyncClient(
                base_url=url, verify=trust, http2=http2, headers={"x-api-key": key}
            ) as http:
                async with http.stream("POST", CHAT, json={"messages": HI, "stream": True}) as response:
                    assert (response.status_code, response.http_version == "HTTP/2") == (200, http2)
                    assert (await http.get("/status")).json()["running"] == 1
            async with httpx.AsyncClient(base_url=url, verify=trust, headers={"x-api-key": key}) as http:
                with trio.fail_after(10):
                    while (await http.get("/status")).json()["running"]:
                        await trio.sleep(0.01)


async def test_at_the_connection_limit_idle_ones_give_way_and_then_the_next_gets_503():
    async with serving(ScriptedBackend(step_seconds=0.01), Limits(max_connections=2)) as server:
        idle, busy = await connect(server.port), await connect(server.port)
        await busy.send_all(http1_request(CHAT, {"messages": HI}))
        await until(lambda: load(server.engine) == (1, 0))
        assert (await server.http.get("/health")).status_code == 503  # a new one may have a request unread
        await trio.sleep(1)
        async with server.http.stream("POST", CHAT, json={"messages": HI, "stream": True}) as second:
            assert (second.status_code, await idle.receive_some()) == (200, b"")
            refused = await server.http.get("/health")
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "too_many_connections")
        await idle.aclose()
        await busy.aclose()


@pytest.mark.parametrize(("depth", "status"), [(255, 200), (256, 400)])
async def test_nesting_is_limited_and_brackets_in_strings_do_not_count(depth, status):
    body = json.dumps({"messages": user('\\"' + "[" * 500), "extra": "HERE"})
    async with serving(ScriptedBackend("ok")) as server, await connect(server.port) as stream:
        client = Http2(stream)
        stream_id = await client.begin(CHAT)
        await client.send_body(stream_id, body.replace('"HERE"', "[" * depth + "]" * depth).encode())
        answer = await client.answer(stream_id)
    assert (answer[0], "256 deep" in answer[1]) == (status, status == 400)


async def test_of_two_valid_keys_in_one_request_the_operators_counts():
    async with serving(
        ScriptedBackend(), access=Access(keys=list("abcdefg"), operator_keys=["op"])
    ) as server:
        for key in "abcdefg":
            headers = {"x-api-key": key, "authorization": "Bearer op"}
            assert (await server.http.post("/models/unload", headers=headers)).status_code == 200
