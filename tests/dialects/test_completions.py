"""Tools, reasoning and shaped answers in chat and text completions."""

import json
import re

import pytest
from openai.types.chat import ChatCompletionChunk

from dialects.apis import CLOCK, WEATHER, Chat, refusal
from dialects.scripts import call, last_prompt, think, tool_backend
from killcord.testing import ScriptedBackend
from support.engines import HI
from support.serving import CHAT, COMPLETIONS, ENDPOINTS, events_of, serving, streamed_text

YES = {"const": "yes"}


async def test_two_calls_stream_with_indices_and_usage_comes_last():
    script = think("Both.") + call("weather", city="Oslo") + '\n<tool_call>\n{"name": "clock"}\n</tool_call>'
    async with serving(tool_backend(script, step_seconds=0.001)) as server:
        usage = {"include_usage": True}
        response = await server.chat(**Chat.body(HI, [WEATHER, CLOCK]), stream=True, stream_options=usage)
    *chunks, last = map(ChatCompletionChunk.model_validate, events_of(response.text)[:-1])
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    assert [(one.index, one.type, one.function.name) for one in deltas if one.id] == [
        (0, "function", "weather"),
        (1, "function", "clock"),
    ]
    arguments = ["".join(one.function.arguments for one in deltas if one.index == index) for index in (0, 1)]
    assert [*map(json.loads, arguments)] == [{"city": "Oslo"}, {}]
    assert (chunks[-1].choices[0].finish_reason, last.choices) == ("tool_calls", [])
    assert len("Both.") <= last.usage.completion_tokens_details.reasoning_tokens <= len(think("Both."))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_json": json.dumps(YES)}, '"yes"'),
        ({"structured_outputs": {"json": YES}}, '"yes"'),
        ({"json_schema": YES}, '"yes"'),
        ({"response_format": {"type": "json_object", "schema": YES}}, '"yes"'),
        ({"response_format": {"type": "json_object"}}, "{}"),
        ({"structured_outputs": {"json_object": True}}, "{}"),
    ],
    ids=str,
)
async def test_every_spelling_of_a_shaped_answer(path, fields, pattern):
    async with serving(ScriptedBackend("{} and more")) as server:
        response = await server.http.post(path, json=ENDPOINTS[path]("Hi") | fields | {"stream": True})
    assert re.fullmatch(pattern, streamed_text(response.text).strip())


async def test_template_options_and_continuation_reach_the_prompt():
    template = "{{ mood }} {{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].content }}"
    async with serving(backend := ScriptedBackend("", chat_template=template)) as server:
        await server.chat(
            chat_template_kwargs={"mood": "calm", "enable_thinking": True}, reasoning_effort="low"
        )
        assert last_prompt(backend) == "calm True low Hi"
    async with serving(backend := ScriptedBackend("")) as server:
        turns = [*HI, {"role": "assistant", "content": "Well,"}]
        await server.chat(messages=turns, continue_final_message=True, add_generation_prompt=False)
        assert last_prompt(backend).endswith("assistant\nWell,")


async def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone():
    body = Chat.body(HI, [WEATHER, CLOCK])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": body["tools"][1:]}}
    async with serving(backend := tool_backend(call("weather", city="Oslo"))) as server:
        replies = [(await server.chat(**body, tool_choice=how)).json() for how in ("auto", allowed, "none")]
    calls = [reply["choices"][0]["message"].get("tool_calls", []) for reply in replies]
    assert [[made["function"]["name"] for made in some] for some in calls] == [["weather"], ["clock"], []]
    assert backend.prompts[0] == backend.prompts[1] == backend.prompts[2]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "json_schema": YES}, "json_schema"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"functions": [CLOCK]}, "functions"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_refusal_names_the_clients_field(fields, place):
    async with serving(tool_backend("")) as server:
        assert (await refusal(server, CHAT, {"messages": HI} | fields)).startswith(place + " ")
