"""Tools, calls, outputs and switches are checked when a request is made, and reach the template."""

from functools import reduce

import pytest

from chat.families import own_templates
from chat.rig import QUESTION, TOOLS, Rig, call, results, rig_of
from killcord import ChatRequest, InvalidRequest, JsonSchema, Message, OneOf, Regex, Tool, ToolCall, UseTool

DEEP = reduce(lambda inner, _: {"a": inner}, range(2000), {})
HALF = "\udc00"


def calling(**function):
    return {"messages": [{"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}]}


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": "f"}, "tools"),
        ({"tools": [Tool("f")] * 513}, "tools"),
        ({"tools": [Tool("f"), Tool("f")]}, "tools[1].name"),
        ({"tools": [Tool("a b")]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [Tool("f", HALF)]}, "tools[0].description"),
        ({"tools": [Tool("f", strict="yes")]}, "tools[0].strict"),
        *(
            ({"tools": [Tool("f", "", schema)]}, "tools[0].parameters")
            for schema in (
                [],
                DEEP,
                {HALF: 1},
                {"a": [HALF]},
                {"a": float("nan")},
                {"type": "array"},
                {"a": "x" * 2**18},
            )
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": [Tool("f")], "tool_choice": UseTool("g")}, "tool_choice"),
        (calling(), "messages[0].tool_calls[0].name"),
        (calling(name="f", arguments=DEEP), "messages[0].tool_calls[0].arguments"),
        (calling(name="f", arguments=HALF), "messages[0].tool_calls[0].arguments"),
        ({"messages": [Message("assistant", "", reasoning=HALF)]}, "messages[0].reasoning"),
        ({"messages": [Message("user", "", reasoning="x")]}, "messages[0].reasoning"),
        ({"output": {"type": "object"}}, "output"),
        ({"output": JsonSchema(DEEP)}, "output.schema"),
        ({"output": Regex(HALF)}, "output.pattern"),
        ({"output": OneOf([])}, "output.choices"),
        ({"reasoning": "high"}, "reasoning"),
        ({"reasoning_effort": "<|im_end|>"}, "reasoning_effort"),
        ({"reasoning_budget": -1}, "reasoning_budget"),
        ({"continue_last": True}, "continue_last"),
        ({"template_options": {"messages": []}}, "template_options"),
        ({"template_options": {"a": HALF}}, "template_options"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_with_its_place(options, field):
    with pytest.raises(InvalidRequest) as refusal:
        ChatRequest(**{"messages": [QUESTION]} | options)
    assert refusal.value.field == field


def test_openais_shapes_are_read():
    request = ChatRequest(
        **calling(name="f", arguments={"a": 1}),
        tools=[{"type": "function", "function": {"name": "f", "description": None, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
    )
    assert request.conversation[0].tool_calls == (ToolCall("1", "f", '{"a": 1}'),)
    assert (request.functions, request.tool_choice) == ((Tool("f", strict=True),), UseTool("f"))


def test_size_counts_all_that_reaches_the_prompt():
    text = "x" * 10_000
    turn = Message("assistant", "", reasoning=text, tool_calls=(ToolCall("1", "f", text),))
    request = ChatRequest([turn], tools=[Tool("f", text, {"title": text})], template_options={"a": text})
    assert 50_000 < request.size < 51_000


@pytest.mark.parametrize("arguments", ['{"city": "Ro', "[1]", "[" * 5000, '{"a": "\\udc00"}'], ids=range(4))
def test_past_arguments_that_are_no_json_object_are_shown_as_they_were(arguments):
    turn = Message("assistant", "", tool_calls=(ToolCall("1", "f", arguments),))
    assert arguments in rig_of("Qwen XML").text([QUESTION, turn])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ",,"),
        ({"reasoning": True}, "True,,"),
        ({"reasoning_effort": "high"}, "True,high,"),
        ({"reasoning_effort": "none"}, "False,,"),
        ({"reasoning_budget": 0}, "False,,"),
        ({"template_options": {"mood": "calm", "enable_thinking": False}}, "False,,calm"),
    ],
)
def test_switches_reach_the_template(options, expected):
    rig = Rig("{{ messages[0].content }}|{{ enable_thinking }},{{ reasoning_effort }},{{ mood }}")
    assert rig.text(**options).partition("|")[2] == expected


@own_templates
def test_results_are_written_in_the_order_of_their_calls(name):
    calls = tuple(call("get", {"a": id_}, id_) for id_ in "xyz")
    asked, answers = [QUESTION, Message("assistant", "", tool_calls=calls)], results(calls)
    rig = rig_of(name)
    shuffled, ordered = (rig.prepare([*asked, *run], tools=TOOLS) for run in (answers[::-1], answers))
    assert list(shuffled.prompt.tokens) == list(ordered.prompt.tokens)
