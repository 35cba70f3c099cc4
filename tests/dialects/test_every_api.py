"""What has to hold in chat completions, Messages and Responses alike."""

import json

import anthropic
import jsonschema
import openai
import pytest

from dialects.apis import CITY, CLOCK, WEATHER, Chat, both_ways, every_api, refusal, speaking
from dialects.scripts import call, last_prompt, think, tool_backend
from killcord.testing import ScriptedBackend
from killcord_server.settings import Limits
from support.engines import HI, Gate, assert_free, user
from support.serving import events_of

OSLO = call("weather", city="Oslo")
IMPOSSIBLE = {"type": "object", "properties": {"city": {"$ref": "#/$defs/missing"}}, "required": ["city"]}
BARE = OSLO.splitlines()[1]


@every_api
async def test_a_reply_is_the_same_streamed_and_not(kind):
    script = think("Hm, é.") + "Let me look.\n" + OSLO + "\n" + call("clock")
    async with speaking(kind, tool_backend(script, step_seconds=0.001)) as api:
        whole, streamed = [await api.ask(HI, stream, tools=[WEATHER, CLOCK]) for stream in (False, True)]
    assert whole == streamed
    assert (whole.reasoning, whole.text, whole.ending) == ("Hm, é.", "Let me look.", "tool_calls")
    assert whole.calls == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert len({*whole.call_ids, *streamed.call_ids}) == 4


@every_api
@both_ways
async def test_reasoning_and_a_result_reach_the_template_and_extend_the_cache(kind, stream):
    backend = tool_backend(lambda prompt: "Wet." if "rain" in prompt else think("Ask the tool.") + OSLO)
    async with speaking(kind, backend) as api:
        first = await api.ask(HI, stream, tools=[WEATHER])
        prompt = last_prompt(backend)
        second = await api.ask([*HI, *first.turns, *api.results(first, "rain")], stream, tools=[WEATHER])
    assert last_prompt(backend).startswith(prompt + think("Ask the tool.") + OSLO)
    assert (second.text, second.ending, second.prompt_tokens) == ("Wet.", "stop", len(backend.prompts[-1]))
    assert (first.cached_tokens, second.cached_tokens >= first.prompt_tokens) == (0, True)


@every_api
async def test_a_salt_keeps_prompts_apart(kind):
    async with speaking(kind, tool_backend("ok")) as api:
        answers = [await api.ask(user("x" * 300), extra={"cache_salt": salt}) for salt in "aba"]
    assert [answer.cached_tokens > 0 for answer in answers] == [False, False, True]


@every_api
@both_ways
@pytest.mark.parametrize(
    ("script", "limit", "calls", "ending"),
    [
        ("One moment. " + OSLO, None, [("weather", {"city": "Oslo"})], "tool_calls"),
        ("<think>\nI will ask. " + OSLO, None, [("weather", {"city": "Oslo"})], "tool_calls"),
        (OSLO, OSLO.index("slo"), [], "length"),
        (OSLO.replace("}}", ', "dry": yes}}'), None, [("weather", {"city": "Oslo"})], "tool_calls"),
        (f"<tool_call>[{BARE}, {BARE}]</tool_call>", None, [("weather", {"city": "Oslo"})] * 2, "tool_calls"),
    ],
    ids=["prose first", "reasoning left open", "cut short", "malformed", "a list"],
)
async def test_untidy_calls(kind, stream, script, limit, calls, ending):
    async with speaking(kind, tool_backend(script, step_seconds=0.001)) as api:
        answer = await api.ask(HI, stream, tools=[WEATHER], limit=limit)
    assert (answer.calls, answer.ending) == (calls, ending)


@every_api
@both_ways
async def test_no_limit_breaks_a_reply(kind, stream):
    script = think("a") + "b" + OSLO
    async with speaking(kind, tool_backend(script)) as api:
        for limit in range(1, len(script)):
            body = kind.body(HI, tools=[WEATHER], limit=limit) | {"stream": stream}
            response = await api.server.http.post(kind.path, json=body)
            assert response.status_code == 200
            assert '"finish_cause":"max_tokens"' in response.text


@every_api
async def test_the_choice_of_tools_is_enforced(kind):
    async with speaking(kind, backend := tool_backend(OSLO + "\n" + OSLO)) as api:
        assert len((await api.ask(HI, tools=[WEATHER])).calls) == 2
        assert len((await api.ask(HI, tools=[WEATHER], parallel=False)).calls) == 1
        assert (await api.ask(HI, tools=[WEATHER], choice="none", limit=200)).calls == []
        backend.reply = ""
        for choice in ("clock", "required"):
            answer = await api.ask(
                HI, tools=[CLOCK | {"strict": True}], choice=choice, think=False, limit=200
            )
            assert [name for name, _ in answer.calls][:1] == ["clock"]
        assert "tool_choice" in await refusal(api.server, kind.path, kind.body(HI, [CLOCK], "calendar"))


@every_api
async def test_reasoning_is_switched_and_given_a_budget(kind):
    async with speaking(kind, backend := tool_backend(think("x" * 200) + "Done.")) as api:
        answer = await api.ask(HI, extra={"reasoning_budget_tokens": 20})
        assert 0 < len(answer.reasoning) <= 20
        assert "</think>" not in last_prompt(backend)
        await api.ask(HI, think=False)
        assert "</think>" in last_prompt(backend)


@every_api
async def test_an_answer_is_held_to_its_schema_after_the_reasoning(kind):
    async with speaking(kind, backend := tool_backend(think("Free text.") + '{"city": "Oslo"} Bye!')) as api:
        answer = await api.ask(HI, schema=CITY)
        assert (answer.reasoning, json.loads(answer.text)) == ("Free text.", {"city": "Oslo"})
        backend.reply = "No JSON from me."
        jsonschema.validate(json.loads((await api.ask(HI, schema=CITY, think=False)).text), CITY)


@every_api
async def test_a_strict_schema_that_cannot_be_compiled_is_refused_by_its_place(kind):
    tools = [CLOCK, WEATHER | {"parameters": IMPOSSIBLE, "strict": True}]
    async with speaking(kind, backend := tool_backend("free text")) as api:
        assert kind.schema_place.format(1) in await refusal(api.server, kind.path, kind.body(HI, tools))
        assert kind.format_field in await refusal(api.server, kind.path, kind.body(HI, schema=IMPOSSIBLE))
    assert backend.computed_tokens == 0


@every_api
@pytest.mark.parametrize("choice", [None, "required"])
async def test_twenty_large_tools_are_relaxed_only_if_not_strict(kind, choice):
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "count": {"allOf": [{"type": "integer"}, {"exclusiveMinimum": 0}], "default": 1},
            "link": {"type": "string", "format": "uri"},
            "name": {"type": "string", "pattern": "^(?!tmp)[a-z]+$"},  # no grammar can look ahead
        },
        "required": ["count"],
    }
    tools = [{"name": f"tool_{n}", "description": "Words. " * 400, "parameters": schema} for n in range(20)]
    assert 50_000 < len(json.dumps(tools)) < 80_000
    async with speaking(kind, tool_backend(call("tool_7", count=3), trained_ctx=2**17), ctx=2**17) as api:
        assert (await api.ask(HI, True, tools=tools, choice=choice)).calls == [("tool_7", {"count": 3})]
        tools[4] = tools[4] | {"strict": True}
        assert kind.schema_place.format(4) in await refusal(
            api.server, kind.path, kind.body(HI, tools, choice)
        )


@every_api
async def test_a_reply_that_waits_is_kept_alive_with_real_events(kind):
    gate = Gate()
    async with speaking(kind, tool_backend("ok", before_step=gate), Limits(keep_alive_seconds=0.02)) as api:
        events = []
        async with api.server.http.stream(
            "POST", kind.path, json=kind.body(HI) | {"stream": True}
        ) as response:
            async for line in response.aiter_lines():
                events += events_of(line)
                if len(events) == 5:
                    gate.open()
    if kind is Chat:
        assert [event["choices"][0]["delta"] for event in events[1:5]] == [{}] * 4
    else:
        opening = [event["type"] for event in events[:5]]
        assert opening in (
            ["message_start", *["ping"] * 4],
            ["response.created", *["response.in_progress"] * 4],
        )


@every_api
async def test_a_failure_is_a_500_before_any_output_and_raised_by_the_sdk_after(kind):
    def fail(step):
        if len(backend.steps) in (1, 5):
            raise RuntimeError("kernel fault")

    async with speaking(kind, backend := ScriptedBackend(step_seconds=0.005, before_step=fail)) as api:
        statuses = []
        for _ in range(2):
            with pytest.raises((openai.APIError, anthropic.APIError), match="kernel fault") as caught:
                await api.ask(HI, True)
            statuses.append(getattr(caught.value, "status_code", 200))
        assert statuses == [500, 200]
        await assert_free(api.server.engine, backend)


@every_api
@both_ways
async def test_refusals_have_true_statuses(kind, stream):
    async with speaking(kind, ScriptedBackend(step_seconds=0.005), slots=1, queue=0, ctx=2000) as api:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="2000"):
            await api.ask(user("x" * 2000), stream)
        async with api.server.engine.chat(HI):
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="queue") as caught:
                await api.ask(HI, stream)
    assert caught.value.response.json()["error"]["type"] == "rate_limit_error"


@every_api
@pytest.mark.parametrize(
    "media", ["image", "input_image", "image_url", "input_audio", "document", "input_file"]
)
async def test_media_are_refused_also_inside_a_tool_result(kind, media):
    async with speaking(kind, tool_backend(OSLO)) as api:
        first = await api.ask(HI, tools=[WEATHER])
        earlier = json.loads(json.dumps([*HI, *first.turns], default=lambda block: block.to_dict()))
        for turns in (user([{"type": media}]), earlier + api.results(first, [{"type": media}])):
            message = await refusal(api.server, kind.path, kind.body(turns, [WEATHER]))
            assert f"[0] has type '{media}', which is not supported" in message


@every_api
@both_ways
@pytest.mark.parametrize("choice", [None, "required"])
async def test_a_call_that_is_cut_short_anywhere_leaves_no_markup(kind, stream, choice):
    async with speaking(kind, tool_backend(OSLO)) as api:
        for limit in (1, 5, 11, 14, 25, 40, len(OSLO) - 3):
            answer = await api.ask(HI, stream, tools=[WEATHER], choice=choice, limit=limit, think=False)
            assert (answer.text, answer.calls, answer.ending) == ("", [], "length"), limit


@every_api
async def test_neighbours_with_one_role_are_one_turn(kind):
    async with speaking(kind, backend := tool_backend("ok")) as api:
        await api.ask([*user("Rename it."), *user("No, copy it.")])
    assert "user\nRename it.\nNo, copy it.<" in last_prompt(backend)
