"""Requests inside the limits that cost much outside the model: each is served or refused, and can be left."""

import gc
import json
import re
import signal
import socket
import threading
from decimal import Decimal

import psutil
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from dialects.scripts import call, tool_backend
from killcord import ChatRequest, InvalidRequest
from killcord.testing import ScriptedBackend
from killcord_server.dialects.encoding import LazyList, json_parts
from killcord_server.http import json_limits
from support.clients import Leaver, http1_request
from support.engines import HI, load, until, user
from support.processes import SCRIPTED, grammar_processes, server_process
from support.serving import CHAT, COMPLETIONS, events_of, serving

FORCED = {"type": "array", "minItems": 10_000, "items": {"const": "word " * 240}}
WIDE_PATTERN = "(?i)" + r"\pL" * 87_000
OPTIONAL = {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(510)}}
LONG_TEXT = "word " * 3_300_000
LONG_CHAT = {"messages": user(LONG_TEXT)}


def is_offloading():
    return any(thread.name == "killcord-offloaded" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"json_schema": FORCED}, '["wor'),
        ({"json_schema": FORCED | {"items": {"const": "word " * 2400}}}, '["wor'),
        ({"guided_regex": "a{200000}", "n": 15}, "aaaaa"),
    ],
    ids=["12 MB", "120 MB", "a pattern"],
)
async def test_five_tokens_of_much_forced_text_take_one_step(fields, text):
    backend = ScriptedBackend()
    async with serving(backend) as server:
        choices = (await server.chat(max_tokens=5, **fields)).json()["choices"]
    assert {(choice["message"]["content"], choice["finish_cause"]) for choice in choices} == {
        (text, "max_tokens")
    }
    assert backend.computed_tokens < 60


async def test_patterns_that_would_take_gigabytes_are_refused():
    async def refused(number):
        error = (await server.chat(guided_regex=WIDE_PATTERN + str(number))).json()["error"]
        assert (error["param"], "cannot be enforced" in error["message"]) == ("guided_regex", True)

    async with serving(ScriptedBackend()) as server:
        async with trio.open_nursery() as clients:
            for number in range(4):
                clients.start_soon(refused, number)
        await until(lambda: not grammar_processes())


async def test_an_object_with_hundreds_of_optional_properties_is_served():
    wanted = {"p3": 1, "p509": 2}
    async with serving(ScriptedBackend(json.dumps(wanted))) as server:
        message = (await server.chat(json_schema=OPTIONAL)).json()["choices"][0]["message"]
        assert json.loads(message["content"]) == wanted
    async with serving(tool_backend(call("f", **wanted))) as server:
        tools = [{"type": "function", "function": {"name": "f", "parameters": OPTIONAL}}]
        message = (await server.chat(tools=tools, tool_choice="required")).json()["choices"][0]["message"]
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == wanted


async def test_the_real_model_keeps_to_a_word_limit_a_step_and_the_listed_keys(smollm):
    async def answer(question, **fields):
        reply = await server.chat(messages=user(question), seed=1, **fields)
        return [(choice["message"]["content"], choice["finish_reason"]) for choice in reply.json()["choices"]]

    dog = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    async with serving(smollm, kv_tokens=4096) as server:
        ((story, _),) = await answer("Tell a story.", guided_regex=r"(\S+\s*){1,200}", max_tokens=60)
        assert len(story.split()) > 20 and not re.match(r"\s", story)
        for price, _ in await answer(
            "A price?", json_schema={"type": "number", "multipleOf": 0.07, "maximum": 99, "minimum": 1}, n=4
        ):
            assert Decimal(price) % Decimal("0.07") == 0
        for text, reason in await answer(
            "invent a dog", json_schema=dog | {"required": ["name", "age"]}, n=8, max_tokens=60
        ):
            assert (list(json.loads(text)), reason) == (["name", "age"], "stop")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": LONG_TEXT, "with_pieces": True}),
        ("/v1/messages/count_tokens", LONG_CHAT),
        ("/v1/responses", {"input": [{"role": "user", "content": "a"}] * 90_000}),
    ],
    ids=["tokenising", "counting", "parsing"],
)
async def test_a_hang_up_stops_work_on_a_large_body(path, body, caplog):
    caplog.set_level("INFO", "killcord.request")
    async with serving(ScriptedBackend()) as server:
        client = await Leaver.send(server.port, "fin", path, body)
        await until(is_offloading)
        await client.leave()
        await until(lambda: not server.service.controls and not is_offloading())
    assert "outcome=cancelled cause=not_yet_queued" in caplog.text


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/tokenize"])
async def test_counting_and_tokenising_have_their_deadline(path):
    async with serving(ScriptedBackend()) as server:
        body = LONG_CHAT if "count" in path else {"content": LONG_TEXT}
        assert (
            await server.http.post(path, json=body, headers={"X-Request-Timeout": "0.2"})
        ).status_code == 504


async def test_large_replies_arrive_whole():
    async with serving(ScriptedBackend()) as server:
        text = "word é" * 20_000
        tokens = (await server.http.post("/tokenize", json={"content": text, "with_pieces": True})).json()[
            "tokens"
        ]
        assert bytes(token["id"] for token in tokens).decode() == text
        assert [token["piece"] for token in tokens[4:7]] == [" ", [0xC3], [0xA9]]

        options = {"n": 20, "max_tokens": 60, "logprobs": True, "top_logprobs": 20}
        for choice in (await server.chat(**options)).json()["choices"]:
            entries = choice["logprobs"]["content"]
            assert "".join(entry["token"] for entry in entries) == choice["message"]["content"]
            assert [len(entry["top_logprobs"]) for entry in entries] == [20] * 60


async def test_a_reader_who_pauses_gets_every_logprob():
    body = {"messages": HI, "stream": True, "n": 4, "max_tokens": 1500, "logprobs": True, "top_logprobs": 20}
    async with serving(ScriptedBackend()) as server, server.http.stream("POST", CHAT, json=body) as reply:
        await until(lambda: load(server.engine) == (0, 0), 60)
        choices = [
            choice for event in events_of((await reply.aread()).decode())[:-1] for choice in event["choices"]
        ]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]) == 4 * 1500


@pytest.mark.parametrize(("item", "count"), [("[]", 5_000_000), ('""', 500_001), ("0", 2**21 + 1)])
async def test_a_body_of_countless_values_is_refused_undecoded(item, count):
    async with serving(ScriptedBackend()) as server:
        response = await server.http.post(COMPLETIONS, content=f'{{"prompt": [{",".join([item] * count)}]}}')
    assert response.status_code == 400 and "JSON has more than" in response.text


_JSON = st.recursive(
    st.text('\\"[]{},é') | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\"[,'), inner),
    max_leaves=20,
)


def items_in(value):
    if isinstance(value, dict):
        return 1 + sum(1 + items_in(inner) for inner in value.values())
    return 1 + sum(map(items_in, value)) if isinstance(value, list) else isinstance(value, str)


@given(_JSON, st.integers(1, 7))
def test_items_are_counted_exactly_wherever_the_slices_fall(value, size):
    body = json.dumps([value]).encode() + b" " * size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE", size)
        patch.setattr(json_limits, "MAX_ITEMS", items_in([value]))
        json_limits.check_json(body)
        patch.setattr(json_limits, "MAX_ITEMS", items_in([value]) - 1)
        with pytest.raises(InvalidRequest):
            json_limits.check_json(body)


@given(_JSON, st.integers(1, 3))
def test_lazy_lists_are_encoded_as_lists_are(value, at_once):
    def lazy(value):
        if isinstance(value, dict):
            return {key + "\0": lazy(inner) for key, inner in value.items()}
        return LazyList(lazy, value, at_once) if isinstance(value, list) else value

    assert json.loads(b"".join(json_parts(lazy(value))).replace(b"\\u0000", b"")) == value


STATES = {
    "forced text": (CHAT, {"messages": HI, "json_schema": FORCED, "n": 128}),
    "compiling": (CHAT, {"messages": HI, "guided_regex": "a?b?" * 50_000}),
    "tokenising": ("/tokenize", {"content": LONG_TEXT, "with_pieces": True}),
    "parsing": ("/v1/responses", {"input": [{"role": "user", "content": "a"}] * 90_000}),
    "logprobs unread": (
        CHAT,
        {"messages": HI, "stream": True, "n": 128, "logprobs": True, "top_logprobs": 20},
    ),
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("second", [None, signal.SIGINT], ids=["SIGTERM", "and a second signal"])
async def test_signals_end_the_server_and_all_its_processes(state, second):
    with server_process(*SCRIPTED, "babbles", "--drain-seconds", 600 if second else 0) as (process, url):
        server, address = psutil.Process(process.pid), ("127.0.0.1", int(url.rpartition(":")[2]))
        with socket.create_connection(address) as first, socket.create_connection(address) as other:
            started = sum(server.cpu_times()[:2])
            for client in (first, other):
                client.sendall(http1_request(*STATES[state]))
            await until(lambda: sum(server.cpu_times()[:2]) > started + 0.3 or grammar_processes(process.pid))
            family = server.children(recursive=True)
            for number in filter(None, (signal.SIGTERM, second)):
                process.send_signal(number)
            await until(lambda: process.poll() is not None, 30)
    assert process.returncode != 0 if second else process.returncode == 0
    await until(lambda: all(map(has_ended, family)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_decoding_many_floats_calls_back_so_that_it_can_be_left():
    body = b'{"prompt": "x", "unknown": [%b1]}' % (b"1e308," * 2_000_000)
    async with serving(ScriptedBackend("ok")) as server:
        left = await server.http.post(COMPLETIONS, content=body, headers={"X-Request-Timeout": "0.1"})
        assert left.status_code == 504 and not is_offloading()
        assert (await server.http.post(COMPLETIONS, content=body)).status_code == 200
        assert (
            await server.http.post(COMPLETIONS, content=b'{"prompt": "x", "a": 1e999}')
        ).status_code == 400


async def test_json_inside_a_string_is_not_built_beyond_the_limits():
    lists = '{"enum": [%s[]]}' % ("[]," * 600_000)
    made = {"id": "1", "function": {"name": "f", "arguments": lists}}
    async with serving(tool_backend("ok")) as server:
        assert "the limit is" in (await server.chat(guided_json=lists)).json()["error"]["message"]
        messages = [*HI, {"role": "assistant", "tool_calls": [made]}]
        rendered = await server.http.post("/apply-template", json={"messages": messages})
        assert "invalid_arguments" in rendered.json()["prompt"]


async def test_loading_a_model_has_its_deadline():
    async with serving(ScriptedBackend(), others={"other": ScriptedBackend()}) as server:
        headers = {"X-Request-Timeout": "0.000001"}
        assert (
            await server.http.post("/models/load", json={"model": "other"}, headers=headers)
        ).status_code == 504


@pytest.mark.parametrize("ending", ["hang-up", "refusal", "deadline"])
async def test_what_was_made_of_a_body_does_not_wait_for_the_garbage_collector(ending):
    def requests():
        return sum(isinstance(one, ChatRequest) for one in gc.get_objects())

    async with serving(ScriptedBackend()) as server:
        gc.collect()
        before = requests()
        gc.disable()
        try:
            if ending == "hang-up":
                client = await Leaver.send(server.port, "fin", "/v1/messages/count_tokens", LONG_CHAT)
                await until(lambda: requests() > before)
                await client.leave()
            elif ending == "refusal":
                assert (
                    await server.http.post(CHAT, json={"messages": user("word " * 50_000)})
                ).status_code == 400
            else:
                await server.http.post(
                    "/v1/messages/count_tokens", json=LONG_CHAT, headers={"X-Request-Timeout": "0.5"}
                )
            await until(lambda: requests() == before)
        finally:
            gc.enable()
