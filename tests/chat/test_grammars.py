"""What a grammar lets through is what was asked for, once the parser has read it."""

import json
from random import Random

import jsonschema
import pytest

from chat.families import REASONING, own_templates
from chat.rig import SCHEMA, STRICT, TOOLS, accepts, call, calls_of, matcher, rig_of, sampled
from killcord import (
    CompletionRequest,
    InvalidRequest,
    JsonObject,
    JsonSchema,
    Message,
    OneOf,
    Regex,
    Tool,
    UseTool,
)
from support.prompting import grammar_of

AWKWARD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "allOf": [{"properties": {"id": {"type": "string", "pattern": "^[0-9]{2}$"}}, "required": ["id"]}],
    "properties": {
        "day": {"type": "string", "format": "date", "default": "2027-01-01"},
        "size": {"type": "integer", "exclusiveMinimum": 0, "maximum": 5},
        "either": {"anyOf": [{"enum": ["1", "null"]}, {"const": 2}]},
        "maybe": {"type": ["string", "null"], "enum": ["a", "b"]},
        "long": {"type": ["string", "null"], "minLength": 5, "maxLength": 6},
        "tree": {"$ref": "#/$defs/tree"},
        "odd key": {"type": "null"},
    },
    "required": ["day", "size", "either", "maybe"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"next": {"$ref": "#/$defs/tree"}},
            "additionalProperties": False,
        }
    },
}
UNSUPPORTED = [
    {"type": "array", "uniqueItems": True},
    {"type": "string", "pattern": "(?<=a)b"},
    {"type": "string", "format": "no-such-format"},
    {"$ref": "#/$defs/missing"},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"type": 7},
]


def holding(value):
    return {"type": "object", "properties": {"a": value}, "required": ["a"]}


@own_templates
@pytest.mark.parametrize(
    "schema", [SCHEMA, AWKWARD | {"additionalProperties": True}], ids=["usual", "awkward"]
)
def test_whatever_the_grammar_allows_is_a_valid_call(name, schema):
    rig, random = rig_of(name), Random(1)
    options = {
        "tools": [TOOLS[1], Tool("f", "", schema, True)],
        "tool_choice": UseTool("f"),
        "reasoning": False,
    }
    grammar = rig.grammar(**options)
    texts = list(filter(None, (sampled(grammar, random) for _ in range(8))))
    assert len(texts) >= 4
    for text in texts:
        choice = rig.read(text, **options)
        assert (choice.text, [called for called, _ in calls_of(choice)]) == ("", ["f"]), text
        jsonschema.validate(calls_of(choice)[0][1], schema)


@own_templates
def test_with_tools_a_reply_is_calls_or_the_output(name):
    rig = rig_of(name)
    options = {"tools": TOOLS, "output": JsonObject()}
    grammar = rig.grammar(**options)
    calling = rig.written(Message("assistant", "", tool_calls=(call(),)))
    assert accepts(grammar, calling) and len(rig.read(calling, **options).tool_calls) == 1
    assert not accepts(grammar, rig.format.answer + "Hello")
    for answer in ('{"name": "Bob"}', '{"number": 1}', json.dumps({"quoted": calling}, ensure_ascii=False)):
        assert accepts(grammar, rig.format.answer + answer)
        assert rig.read(rig.format.answer + answer, **options).text == answer


@pytest.mark.parametrize("name", REASONING)
@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (JsonSchema(holding({"type": "integer"})), '{"a": 1}', '{"a":  1}'),
        (Regex(r"^\d+/[a-c]$"), "12/b", "12/d"),
        (OneOf(["yes", 'yes, "sir"\n']), 'yes, "sir"\n', "ye"),
    ],
)
def test_an_output_applies_after_the_reasoning(name, output, good, bad):
    rig = rig_of(name)
    thought, opening = rig.format.thinking.open + "Any {text}." + rig.format.thinking.close, rig.format.answer
    grammar = rig.grammar(output=output)
    assert accepts(grammar, thought + opening + good) and accepts(grammar, opening + good)
    assert not accepts(grammar, thought + opening + bad) and not accepts(grammar, thought)
    assert rig.read(thought + opening + good, output=output).text == good
    assert not accepts(rig.grammar(output=output, reasoning=False), thought + opening + good)
    completion = grammar_of(rig.prompter, CompletionRequest("x", output=output))
    assert accepts(completion, good) and not accepts(completion, bad)


def test_a_forced_call_is_forced_as_far_as_its_arguments():
    grammar = rig_of("Hermes").grammar(tools=TOOLS, tool_choice=UseTool("get_weather"), reasoning=False)
    walk = matcher(grammar)
    walk.consume_token(ord("<"))
    assert walk.compute_ff_bytes() == b'tool_call>\n{"name": "get_weather", "arguments": {'


def test_one_call_at_a_time():
    rig = rig_of("Hermes")
    two = rig.written(Message("assistant", "", tool_calls=(call(), call())))
    assert accepts(rig.grammar(tools=STRICT, tool_choice="required"), two)
    assert not accepts(rig.grammar(tools=STRICT, tool_choice="required", parallel_tool_calls=False), two)


def test_nothing_to_enforce_is_no_grammar():
    assert rig_of("Hermes").grammar() is None
    assert rig_of("Hermes").grammar(tools=STRICT, tool_choice="none") is None


@own_templates
@pytest.mark.parametrize("value", UNSUPPORTED, ids=str)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_relaxed(name, value):
    rig = rig_of(name)
    with pytest.raises(InvalidRequest, match="cannot be enforced") as refusal:
        rig.grammar(tools=[TOOLS[0], Tool("f", "", holding(value), strict=True)])
    assert refusal.value.field == "tools[1].parameters"
    relaxed = rig.grammar(tools=[Tool("f", "", holding(value))], tool_choice="required")
    written = (Message("assistant", "", tool_calls=(call("f", {"a": a}),)) for a in ("b", [], 1))
    assert any(accepts(relaxed, rig.written(turn)) for turn in written)
    assert not accepts(relaxed, rig.written(Message("assistant", "", tool_calls=(call("f", {}),))))


@pytest.mark.parametrize(
    ("output", "field"),
    [
        *((JsonSchema(holding(value)), "output.schema") for value in UNSUPPORTED),
        (JsonSchema({"not": {"type": "null"}, "x-guidance": {"lenient": True}}), "output.schema"),
        (Regex("(a"), "output.pattern"),
        (Regex(r"(a)\1"), "output.pattern"),
    ],
)
def test_an_output_that_cannot_be_enforced_is_refused(output, field):
    with pytest.raises(InvalidRequest) as refusal:
        rig_of("Hermes").grammar(output=output)
    assert refusal.value.field == field


@own_templates
def test_twenty_large_tools(name):
    rig = rig_of(name)
    tools = [
        Tool(f"tool_{index}", "Does a thing. " * 230, AWKWARD | {"title": str(index)}, strict=index % 2 == 0)
        for index in range(19)
    ] + [TOOLS[0]]
    assert sum(tool.size for tool in tools) > 70_000
    grammar = rig.grammar(tools=tools, tool_choice="required")
    assert accepts(grammar, rig.written(Message("assistant", "", tool_calls=(call(),))))


@pytest.mark.parametrize("name", REASONING)
def test_a_budget_closes_the_reasoning_at_a_whole_character(name):
    rig = rig_of(name)
    opening = rig.tokens(rig.format.thinking.open)
    options = {"reasoning_budget": 7, "output": OneOf(["Yes."])}
    thought = next(
        i for i, step in enumerate(rig.decoded([*opening, *"🌧🌧🌧🌧".encode()], **options)) if step[1:]
    )
    wishes = [*opening, *"🌧🌧🌧🌧".encode()][: thought + 1] + rig.tokens(rig.format.answer + "Yes.")
    steps = list(rig.decoded(wishes, **options))
    assert sum(len(step) > 1 for step in steps) == 1
    tokens = [token for step in steps for token in step]
    choice = rig.read(tokens, **options)
    assert (choice.reasoning, choice.text) == ("🌧🌧", "Yes.")
    assert accepts(rig.grammar(**options), rig.tokenizer.decode(tokens))


@pytest.mark.parametrize("text", ["No reasoning at all, however long.", "<think>ab</think>Done, and more."])
def test_a_budget_leaves_the_answer_and_the_models_own_ending_alone(text):
    steps = rig_of("Hermes").decoded(text.encode(), reasoning_budget=5)
    assert list(steps) == [[token] for token in text.encode()]


@pytest.mark.parametrize("name", ["Gemma 4", "Qwen XML", "GLM"])
@pytest.mark.parametrize(("least", "most"), [(3, 30), (64, 90), (70, 72), (70, 99)])
def test_both_lengths_of_a_string_hold_exactly(name, least, most):
    rig = rig_of(name)
    syntax = rig.format.arguments
    marker = getattr(syntax, "quote", None) or syntax.close.strip()
    tool = Tool(
        "f", "", {"properties": {"a": {"type": "string", "minLength": least, "maxLength": most}}}, strict=True
    )
    grammar = rig.grammar(tools=[tool], tool_choice="required")

    written = rig.written(Message("assistant", "", tool_calls=(call("f", {"a": "TEXT"}),)))

    def allows(text):
        return accepts(grammar, written.replace("TEXT", text))

    assert [length for length in range(most + 3) if allows("<" * length)] == list(range(least, most + 1))
    assert not any(allows(("é" * at + marker).ljust(most, "x")) for at in range(most))
