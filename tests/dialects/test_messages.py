"""What only Anthropic's API has."""

import json
from functools import partial

import pytest
import trio
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from dialects.apis import CLOCK, MESSAGES, WEATHER, Messages, both_ways, refusal, speaking
from dialects.scripts import call, last_prompt, think, tool_backend
from killcord import Reasoning, Sampling, Text
from killcord.testing import ScriptedBackend
from killcord_server.dialects import endpoints
from killcord_server.dialects.base import Failure, Stamp
from support.engines import HI, user
from support.serving import events_of, serving

STAMP = Stamp("id", "model", created=0, prompt_tokens=1, sampling=Sampling())
HINT = {"cache_control": {"type": "ephemeral"}}
ONE_LEADING_SYSTEM = (
    "{% for message in messages %}{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('The system message must come first.') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text(words):
    return {"type": "text", "text": words}


async def test_sixteen_streams_start_each_block_once_and_stop_it_before_the_next():
    calls = [call("weather", city="Oslo"), call("clock"), call("weather", city="Bø")]
    script = think("Three calls.") + "\n".join(calls)
    body = Messages.body(HI, [WEATHER, CLOCK]) | {"model": "any"}
    streams = []

    def comparable(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.usage.output_tokens

    async def read():
        async with api.client.messages.stream(**body) as stream:
            events = [event async for event in stream if event.type.startswith("content_block")]
            streams.append((events, await stream.get_final_message()))

    async with speaking(Messages, tool_backend(script, step_seconds=0.001)) as api:
        whole = await api.client.messages.create(**body)
        async with trio.open_nursery() as nursery:
            for _ in range(16):
                nursery.start_soon(read)
    assert [block.type for block in whole.content] == ["thinking", "tool_use", "tool_use", "tool_use"]
    assert len({message.id for _, message in streams}) == 16
    for events, message in streams:
        edges = [(event.type, event.index) for event in events if event.type != "content_block_delta"]
        assert edges == [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
        assert [event.index for event in events] == sorted(event.index for event in events)
        assert comparable(message) == comparable(whole)


def test_empty_deltas_start_no_block_and_none_twice():
    encoder = endpoints.ENDPOINTS[MESSAGES].read(json.dumps({"messages": HI}).encode()).encoder(STAMP)
    deltas = [Text(0, ""), Reasoning(0, ""), Reasoning(0, "a"), Text(0, ""), Reasoning(0, "b"), Text(0, "c")]
    events = events_of(b"".join(part for delta in deltas for part in encoder.events([(0, delta)])).decode())
    starts = [event["content_block"]["type"] for event in events if event["type"] == "content_block_start"]
    assert starts == ["thinking", "text"]
    assert [event["type"] for event in events].count("message_start") == 1


async def test_every_event_and_the_message_fit_the_sdks_types():
    body = Messages.body(HI, [WEATHER])
    async with serving(tool_backend(think("Hm.") + "So." + call("weather", city="Oslo"))) as server:
        Message.model_validate((await server.http.post(MESSAGES, json=body)).json())
        stream = (await server.http.post(MESSAGES, json=body | {"stream": True})).text
        card = (await server.http.get("/v1/models")).json()["data"][0]
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events_of(stream))
    assert [f"event: {event.type}" for event in events] == [
        x for x in stream.split("\n") if x[:6] == "event:"
    ]
    deltas = [event.delta for event in events if event.type == "content_block_delta" and event.index == 0]
    assert (deltas[-1].type, bool(deltas[-1].signature)) == ("signature_delta", True)
    assert ModelInfo.model_validate(card).id == "scripted"


@pytest.mark.parametrize("joined", [True, False])
async def test_the_billing_line_does_not_reach_the_prompt_or_spoil_the_cache(joined):
    async with speaking(Messages, backend := ScriptedBackend("ok")) as api:
        for value in ("a1", "b2"):
            line, rules = f"x-anthropic-billing-header: cc_version=2.1; cch={value};", "Be brief. " * 30
            system = [text(f"{line}\n{rules}")] if joined else [text(line), text(rules)]
            answer = await api.ask(HI, extra={"system": system})
    assert last_prompt(backend).startswith(f"<|im_start|>system\n{rules}<|im_end|>")
    assert answer.cached_tokens == answer.prompt_tokens - 1


async def test_system_entries_stay_in_place_and_each_turn_reuses_the_last():
    turns, prompts = [], []
    async with speaking(Messages, backend := ScriptedBackend("ok", chat_template=ONE_LEADING_SYSTEM)) as api:
        for number in range(3):
            turns += [*user(f"Question {number}"), {"role": "system", "content": [text(f"Note {number}")]}]
            answer = await api.ask(turns, extra={"system": "Rules."})
            assert answer.cached_tokens >= (len(backend.prompts[-2]) if number else 0)
            turns += answer.turns
            prompts.append(last_prompt(backend))
    assert prompts[2].startswith(prompts[1])
    assert prompts[2].endswith("user\nQuestion 2\n\nNote 2<|im_end|>\n<|im_start|>assistant\n")


async def test_an_agents_extras_are_accepted_and_moving_a_cache_hint_changes_no_token():
    def body(hinted):
        blocks = [
            text("Rules."),
            text("Go."),
            {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
            {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
            {"type": "tool_result", "tool_use_id": "a", "content": [text("noon")]},
            {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True},
        ]
        blocks[hinted] |= HINT
        return {
            "system": blocks[:1],
            "messages": [
                *user(blocks[1:2]),
                {"role": "assistant", "content": blocks[2:4]},
                *user(blocks[4:5]),
            ],
            "tools": blocks[5:],
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "someone"},
        }

    async with serving(backend := tool_backend("ok")) as server:
        for hinted in range(6):
            headers = {"anthropic-beta": "not-invented-yet-2099"}
            response = await server.http.post(MESSAGES + "?beta=true", json=body(hinted), headers=headers)
            assert response.json()["content"] == [text("ok")]
    assert list(backend.prompts) == [backend.prompts[0]] * 6


async def test_a_cache_hint_is_a_checkpoint_on_a_model_that_needs_them():
    shared = "Shared words. " * 100
    async with speaking(Messages, ScriptedBackend("ok", memory="recurrent")) as api:
        for question in ("First? ", "Second? "):
            answer = await api.ask(user([text("Intro."), text(shared) | HINT, text(question * 100)]))
    assert len(shared) <= answer.cached_tokens < len(shared) + 20


@both_ways
async def test_omitted_thinking_comes_back_in_its_signature(stream):
    omitted = {"thinking": {"type": "adaptive", "display": "omitted"}}
    async with speaking(Messages, backend := tool_backend(think("Privately.") + call("clock"))) as api:
        first = await api.ask(HI, stream, omitted, tools=[CLOCK])
        await api.ask([*HI, *first.turns, *api.results(first, "noon")], stream, omitted, tools=[CLOCK])
    assert first.reasoning == ""
    assert think("Privately.") in last_prompt(backend)


async def test_thinking_has_a_budget():
    async with speaking(Messages, tool_backend(think("x" * 200))) as api:
        answer = await api.ask(HI, extra={"thinking": {"type": "enabled", "budget_tokens": 30}})
    assert 0 < len(answer.reasoning) <= 30


async def test_a_last_assistant_message_is_continued():
    async with speaking(Messages, backend := ScriptedBackend(" is B.")) as api:
        answer = await api.ask([*HI, {"role": "assistant", "content": "The answer"}], think=False)
    assert last_prompt(backend).endswith("<|im_start|>assistant\nThe answer")
    assert answer.text == " is B."


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"stop_sequences": ["zz", "cd"]}, ("ab", "stop_sequence", "cd")),
        ({"max_tokens": 3}, ("abc", "max_tokens", None)),
        ({"messages": user("x" * 79)}, ("ab", "model_context_window_exceeded", None)),
        ({}, ("abcdef", "end_turn", None)),
    ],
)
async def test_stop_reasons(fields, ending):
    body = {"model": "any", "messages": HI, "max_tokens": 50} | fields
    async with speaking(Messages, ScriptedBackend("abcdef"), ctx=100) as api:
        async with api.client.messages.stream(**body) as stream:
            replies = [await stream.get_final_message(), await api.client.messages.create(**body)]
    assert [(one.content[0].text, one.stop_reason, one.stop_sequence) for one in replies] == [ending] * 2


async def test_counting_matches_usage_and_takes_no_slot():
    body = {
        "model": "any",
        "messages": HI,
        "system": "Rules.",
        "tools": Messages.body(HI, [WEATHER])["tools"],
    }
    async with speaking(Messages, tool_backend(None, step_seconds=0.005), slots=1, queue=0) as api:
        usage = (await api.client.messages.create(**body, max_tokens=1)).usage
        async with api.server.engine.chat(HI):
            assert (await api.client.messages.count_tokens(**body)).input_tokens == usage.input_tokens
            assert [model.display_name async for model in api.client.models.list()] == ["scripted"]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"messages": [], "system": "Rules."}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": user([7])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "tool_use"}])}, "messages[0].content[0]"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"mcp_servers": [{"name": "one"}]}, "mcp_servers"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_refusal_names_the_clients_field(fields, place):
    async with serving(tool_backend("")) as server:
        assert (await refusal(server, MESSAGES, Messages.body(HI) | fields)).startswith(place + " ")


async def test_errors_under_the_messages_path_have_anthropics_shape():
    async with serving(ScriptedBackend(), ctx=100) as server:
        missing = await server.http.get(MESSAGES + "/batches")
        assert (await refusal(server, MESSAGES, Messages.body(user("x" * 100)))).startswith(
            "prompt is too long"
        )
    assert (missing.status_code, missing.json()["error"]["type"]) == (404, "not_found_error")
    for status in (400, 401, 403, 404, 408, 429, 500, 503):
        body = endpoints.error_body(MESSAGES + "/count_tokens", Failure(status, "code", "why"))
        assert ErrorResponse.model_validate(body).error.message == "why"


async def test_loading_a_deferred_tool_keeps_the_prefix():
    search = {"name": "search", "input_schema": {"type": "object"}}
    later = {"name": "clock", "description": "Tells the time.", "input_schema": {}, "defer_loading": True}
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "clock"}],
    }
    asked = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
    async with speaking(Messages, backend := tool_backend(call("clock"))) as api:
        ask = partial(api.client.messages.create, model="any", max_tokens=200)
        first = await ask(messages=HI, tools=[search], max_tokens=1)
        before = last_prompt(backend)
        second = await ask(messages=[*HI, asked, *user([found])], tools=[later, search])
    assert "Tells the time." in last_prompt(backend) and "Tells the time." not in before
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens - len("<think>\n\n</think>\n\n")
    assert [block.name for block in second.content] == ["clock"]
