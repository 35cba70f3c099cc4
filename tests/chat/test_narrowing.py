"""An object gets only the keys that its schema lists, and what is written fits the schema as given."""

import json
from decimal import Decimal
from random import Random

import jsonschema
import pytest

from chat.families import own_templates
from chat.rig import accepts, call, rig_of, sampled
from killcord import InvalidRequest, JsonSchema, Message, Tool
from killcord.grammar.narrowing import narrowed

INTEGER = {"type": "integer", "minimum": 0, "maximum": 9}


def having(*names, **others):
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER) | others, "required": list(names)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def kind(name):
    return having(name, kind={"const": name}) | {"required": ["kind", name]}


def grammar_of(schema):
    return rig_of("Hermes").grammar(output=JsonSchema(schema), reasoning=False)


A, AB = {"a": 1}, {"a": 1, "b": 2}
# Each with what is allowed. An invented key in any one of its objects is not.
CLOSED = {
    "plain": (having("a"), A),
    "nested": (having(x=having("a"), y={"type": "array", "items": having("a")}), {"x": A, "y": [A]}),
    "required but not described": (having("a") | {"required": ["a", "b"]}, AB),
    "allOf": ({"allOf": [having("a"), having("b")]}, AB),
    "a base beside properties": (having("a") | ref("B") | {"$defs": {"B": having("b")}}, AB),
    "a base used both ways": (
        having(x=ref("A"), y={"allOf": [ref("A"), having("b")]}) | {"$defs": {"A": having("a")}},
        {"x": A, "y": AB},
    ),
    "one property in two parts": ({"allOf": [having(x=having("a")), having(x=having("b"))]}, {"x": AB}),
    "anyOf beside properties": (having("a") | {"anyOf": [having("b"), having("c")]}, AB),
    "tagged oneOf": (
        {"oneOf": [kind("a"), kind("b")]},
        {"a": 1, "kind": "a"},
    ),
    "a tagged union of references": (
        {"oneOf": [ref("A"), ref("B")], "discriminator": {"propertyName": "kind"}}
        | {"$defs": {"A": kind("a"), "B": kind("b")}},
        {"a": 1, "kind": "a"},
    ),
    "a base before properties": (ref("B") | having("a") | {"$defs": {"B": having("b")}}, {"b": 2, "a": 1}),
    "a reference into a list": (
        having(x={"anyOf": [having("a")]}, y={"$ref": "#/properties/x/anyOf/0"}),
        {"x": A, "y": A},
    ),
    "recursive": (having("a", next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), {"a": 1, "next": A}),
    "recursive through allOf": (
        ref("N") | {"$defs": {"N": having("a", next={"allOf": [ref("N")], "description": "More."})}},
        {"a": 1, "next": {"a": 1, "next": A}},
    ),
    "a reference to a property": (having(x=having("a"), y={"$ref": "#/properties/x"}), {"x": A, "y": A}),
    "a tuple": ({"type": "array", "prefixItems": [having("a")], "items": having("a", "b")}, [A, AB]),
}


def with_an_invented_key(value):
    if isinstance(value, dict):
        yield value | {"invented": 1}
        yield from (value | {key: one} for key, inner in value.items() for one in with_an_invented_key(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], one, *value[at + 1 :]] for one in with_an_invented_key(inner))


@pytest.mark.parametrize(("schema", "good"), CLOSED.values(), ids=CLOSED)
def test_only_listed_keys_are_written(schema, good):
    grammar, random = grammar_of(schema), Random(0)
    assert accepts(grammar, json.dumps(good))
    assert not any(accepts(grammar, json.dumps(bad)) for bad in with_an_invented_key(good))
    texts = list(filter(None, (sampled(grammar, random) for _ in range(10))))
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "schema",
    [
        having("a") | {"additionalProperties": True},
        having("a") | {"additionalProperties": INTEGER},
        having("a") | {"patternProperties": {"^b": INTEGER}},
        having("a") | {"minProperties": 2},
        {"allOf": [having("a"), {"additionalProperties": INTEGER}]},
        having("a") | {"const": AB},
        {"type": "object"},
        {"type": "object", "properties": {}},
    ],
    ids=str,
)
def test_a_schema_can_ask_for_more_keys(schema):
    assert accepts(grammar_of(schema), json.dumps(AB))


def test_branches_of_a_one_of_that_overlap_as_given_are_still_refused():
    with pytest.raises(InvalidRequest, match="oneOf"):
        grammar_of({"oneOf": [having("a"), having(b=INTEGER)]})


@own_templates
@pytest.mark.parametrize("strict", [True, False])
def test_the_objects_in_a_tools_arguments_are_closed_too(name, strict):
    rig = rig_of(name)
    grammar = rig.grammar(tools=[Tool("f", "", having(x=having("a")), strict)], tool_choice="required")
    good, *bad = (
        rig.written(Message("assistant", "", tool_calls=(call("f", arguments),)))
        for arguments in ({"x": A}, *with_an_invented_key({"x": A}))
    )
    assert accepts(grammar, good) and not any(accepts(grammar, text) for text in bad)


def test_a_decimal_step_is_enforced_exactly_or_else_refused():
    refused = []
    for step in (Decimal(cents) / 100 for cents in range(1, 100)):
        try:
            grammar = grammar_of({"type": "number", "multipleOf": float(step)})
        except InvalidRequest:
            refused.append(float(step))
        else:
            assert accepts(grammar, str(step * 3)) and not accepts(grammar, str(step * 3 + Decimal("0.001")))
    assert refused == [0.47, 0.53, 0.57, 0.94]  # no spelling of these is read rightly by llguidance


def test_what_a_schema_says_of_other_keys_holds_for_those_that_another_part_lists():
    schema = {"allOf": [having(x=having("a")), {"additionalProperties": having("b")}]}
    grammar = grammar_of(schema)
    assert accepts(grammar, json.dumps({"x": AB})) and not accepts(grammar, json.dumps({"x": A}))


def test_a_definition_that_is_used_twice_on_each_level_is_written_once():
    def described(name):
        return {"description": "A part.", "allOf": [ref(name)]}

    levels = {f"L{at}": having(x=described(f"L{at + 1}"), y=described(f"L{at + 1}")) for at in range(30)}
    assert len(json.dumps(narrowed(ref("L0") | {"$defs": levels | {"L30": INTEGER}}))) < 30_000
