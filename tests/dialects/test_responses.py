"""What only the Responses API has."""

import re
from functools import partial
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from dialects.apis import CLOCK, RESPONSES, WEATHER, Responses, refusal, speaking
from dialects.scripts import call, last_prompt, think, tool_backend
from killcord.testing import ScriptedBackend
from support.engines import HI, user
from support.serving import events_of, serving

PATCH = 'Add "é"\nto a file'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/ LF /.+/\n%import common.LF"}
TOOLS = [
    {"type": "function"} | WEATHER,
    {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "namespace", "name": "time", "description": "Of time.", "tools": [{"type": "function"} | CLOCK]},
    {"type": "web_search", "external_web_access": False},
]
CALLS = "\n".join([call("weather", city="Oslo"), call("patch", input=PATCH), call("time__clock")])


async def test_the_lifecycle_is_whole_numbered_and_of_the_sdks_types():
    body = {"input": "Hi", "tools": TOOLS[:2]}
    script = think("Hm.") + "So." + call("weather", city="Oslo") + call("patch", input=PATCH)
    async with serving(tool_backend(script, step_seconds=0.001)) as server:
        whole = Response.model_validate((await server.http.post(RESPONSES, json=body)).json())
        stream = (await server.http.post(RESPONSES, json=body | {"stream": True})).text
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(stream))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, _ in groupby(event.type.removeprefix("response.") for event in events)] == [
        "created",
        "in_progress",
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert output == [event.item for event in events if event.type == "response.output_item.done"]
    assert all(
        event.item_id == output[event.output_index].id for event in events if hasattr(event, "item_id")
    )
    deltas = groupby(
        (event for event in events if event.type.endswith(".delta")), lambda event: event.item_id
    )
    texts = ["".join(event.delta for event in group) for _, group in deltas]
    assert texts == ["Hm.", "So.", output[2].arguments, PATCH]
    without_ids = [one.model_dump(exclude={"id", "call_id"}) for one in (*output, *whole.output)]
    assert without_ids[:4] == without_ids[4:]


async def test_every_kind_of_tool_round_trips_and_the_hosted_one_is_left_out():
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}, *HI]
    body = {"model": "any", "instructions": "Rules.", "tools": TOOLS, "store": False, "prompt_cache_key": "k"}
    body["include"] = ["reasoning.encrypted_content"]
    async with speaking(Responses, backend := tool_backend(think("All three.") + CALLS)) as api:
        async with api.client.responses.stream(input=items, **body) as stream:
            reasoning, *calls = (await stream.get_final_response()).output
        prompt = last_prompt(backend)
        items += [
            {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content},
            *calls,
        ]
        items += [{"type": f"{one.type}_output", "call_id": one.call_id, "output": "done"} for one in calls]
        await api.client.responses.create(input=items, **body)
    assert [(one.type, one.namespace, one.name) for one in calls] == [
        ("function_call", None, "weather"),
        ("custom_tool_call", None, "patch"),
        ("function_call", "time", "clock"),
    ]
    assert calls[1].input == PATCH
    assert [words in prompt for words in ("Rules.\n\nBe brief.", "start: /.+/", "Of time.")] == [True] * 3
    assert "web_search" not in prompt
    assert last_prompt(backend).startswith(prompt + think("All three.") + CALLS)
    assert last_prompt(backend).removeprefix(prompt).count("done") == 3


async def test_adding_tools_and_narrowing_them_keeps_the_prompt():
    more = {"type": "additional_tools", "role": "developer", "tools": TOOLS[1:2]}
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    items = [*HI, {"role": "assistant", "content": "Yes?"}, more, *user("Edit.")]
    async with speaking(Responses, backend := tool_backend(call("patch", input=PATCH))) as api:
        await api.client.responses.create(model="any", input=HI, tools=TOOLS[:1], max_output_tokens=1)
        before = last_prompt(backend)
        reply = await api.client.responses.create(
            model="any", input=items, tools=TOOLS[:1], tool_choice=allowed
        )
        assert "Edits files." in last_prompt(backend).removeprefix(before) != last_prompt(backend)
        await api.client.responses.create(
            model="any", input=[more, *HI], tools=TOOLS[:1], max_output_tokens=1
        )
    assert [(made.name, made.input) for made in reply.output] == [("patch", PATCH)]
    assert 'Tool: {"name": "patch"' in last_prompt(backend)


async def test_a_custom_tools_lark_grammar_is_enforced_or_refused():
    def tools(definition):
        return [{"type": "custom", "name": "sum", "format": GRAMMAR | {"definition": definition}}]

    async with speaking(Responses, tool_backend(call("sum", input="1+x"))) as api:
        ask = partial(api.client.responses.create, model="any", input="Hi")
        (made,) = (await ask(tools=tools('start: /[0-9]/ "+" /[0-9]/'))).output
        with pytest.raises(openai.BadRequestError, match=r"tools\[0\]\.format"):
            await ask(tools=tools("start: missing"))
    assert re.fullmatch(r"1\+[0-9]", made.input)


async def test_a_custom_tools_regex_is_enforced():
    tool = {
        "type": "custom",
        "name": "pin",
        "format": GRAMMAR | {"syntax": "regex", "definition": "[0-9]{4}"},
    }
    async with speaking(Responses, tool_backend(call("pin", input="12ab"))) as api:
        (made,) = (await api.client.responses.create(model="any", input="Hi", tools=[tool])).output
    assert (made.input[:2], made.input.isdigit(), len(made.input)) == ("12", True, 4)


async def test_a_call_cut_short_is_incomplete_and_can_be_sent_back():
    script = call("weather", city="Oslo")
    async with speaking(Responses, backend := tool_backend(script)) as api:
        cut = await api.ask(HI, tools=[WEATHER], limit=script.index("slo"))
        await api.ask([*HI, *cut.turns, *user("Go on.")], tools=[WEATHER])
    assert [(item["type"], item["status"]) for item in cut.turns] == [("function_call", "incomplete")]
    assert "Hi\nGo on." in last_prompt(backend)


async def test_logprobs_come_when_included():
    async with speaking(Responses, ScriptedBackend(["Hé", "llo"])) as api:
        reply = await api.client.responses.create(
            model="any", input="Hi", include=["message.output_text.logprobs"], top_logprobs=2
        )
    logprobs = reply.output[0].content[0].logprobs
    assert [(one.token, len(one.top_logprobs)) for one in logprobs] == [("Hé", 2), ("llo", 2)]


async def test_a_failure_in_mid_stream_ends_with_response_failed():
    def fail(step):
        if len(backend.steps) == 4:
            raise RuntimeError("kernel fault")

    async with serving(backend := ScriptedBackend(step_seconds=0.005, before_step=fail)) as server:
        stream = (await server.http.post(RESPONSES, json={"input": "Hi", "stream": True})).text
    *_, error, failed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(stream))
    assert (error.type, error.code, failed.response.status) == ("error", "generation_failed", "failed")
    assert "kernel fault" in failed.response.error.message


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [*HI, {"type": "function_call", "name": "a", "arguments": "{}"}]}, "input[1].call_id"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0]"),
        ({"tools": [TOOLS[3], TOOLS[0], TOOLS[0]]}, "tools[2].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"reasoning": {"effort": 3}}, "reasoning.effort"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_refusal_names_the_clients_field(fields, place):
    async with serving(tool_backend("")) as server:
        assert (await refusal(server, RESPONSES, {"input": "Hi"} | fields)).startswith(place + " ")
