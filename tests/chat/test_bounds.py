"""What llguidance cannot take never reaches it."""

import pytest

from chat.rig import accepts, call, rig_of
from killcord import InvalidRequest, JsonSchema, Message, Regex, Tool
from killcord.chat.lark import literal
from killcord.generation.grammars import Grammars
from killcord.testing.vocabulary import ScriptedTokenizer


def chain(length, link=lambda ref: ref, last=True, prefix="#/$defs/"):
    """Defined from its end, so that each definition refers to one that has been seen."""
    links = {f"d{at}": link({"$ref": f"{prefix}d{at + 1}"}) for at in reversed(range(length))}
    return {"$defs": {f"d{length}": last, **links}, "properties": {"a": {"$ref": f"{prefix}d0"}}}


def member(ref):
    return {"properties": {"a": ref}}


TOO_MUCH = {
    "references": chain(4000),
    "items": chain(2000, lambda ref: {"items": ref}),
    "members": chain(1000, member),
    "a circle": chain(1000, member, {"$ref": "#/$defs/d0"}),
    "escaped references": chain(1000, member, prefix="#/%24defs/"),
    "properties": {"properties": {str(at): {} for at in range(15_000)}},
    "required": {"required": list(map(str, range(15_000)))},
    "a constant": member({"const": [0] * 70_000}),
    "a pattern": member({"type": "string", "pattern": "a?b?" * 50_000}),
}


@pytest.mark.parametrize("schema", TOO_MUCH.values(), ids=TOO_MUCH)
def test_too_much_is_refused_if_strict_and_else_relaxed(schema):
    rig = rig_of("Hermes")
    for options in ({"output": JsonSchema(schema)}, {"tools": [Tool("f", "", schema, strict=True)]}):
        with pytest.raises(InvalidRequest, match=r"cannot be enforced: it .* more than"):
            rig.prepare(**options)
    relaxed = rig.prepare(tools=[Tool("f", "", schema)], tool_choice="required").grammar
    assert accepts(relaxed, rig.written(Message("assistant", "", tool_calls=(call("f", {}),))))


@pytest.mark.parametrize(
    "schema",
    [
        chain(95, member),
        chain(90, member, {"$ref": "#/$defs/d0"}),
        member({"enum": list(range(20_000))}),
        {
            "$defs": {f"d{at}": member({"$ref": f"#/$defs/d{at}"}) for at in range(400)},
            "properties": {f"p{at}": {"$ref": f"#/$defs/d{at}"} for at in range(400)},
        },
    ],
    ids=["deep", "a circle", "an enum", "many definitions"],
)
def test_a_large_schema_within_the_bounds_is_enforced(schema):
    grammar = rig_of("Hermes").prepare(output=JsonSchema(schema)).grammar
    assert accepts(grammar, "{}") and not accepts(grammar, "{]")


@pytest.mark.parametrize("pattern", ["a?b?" * 50_000, "(" * 50_000 + ")" * 50_000], ids=["long", "deep"])
def test_too_much_of_a_pattern_is_refused(pattern):
    with pytest.raises(InvalidRequest, match=r"output\.pattern cannot be enforced"):
        rig_of("Hermes").prepare(output=Regex(pattern))


@pytest.mark.parametrize("name", ["Gemma 4", "Qwen XML", "GLM"])
@pytest.mark.parametrize(("least", "most"), [(3, 30), (64, 90), (70, 72), (70, 99)])
def test_both_lengths_of_a_string_hold_exactly(name, least, most):
    rig = rig_of(name)
    syntax = rig.format.arguments
    marker = getattr(syntax, "quote", None) or syntax.close.strip()
    tool = Tool("f", "", member({"type": "string", "minLength": least, "maxLength": most}), strict=True)
    grammar = rig.prepare(tools=[tool], tool_choice="required").grammar

    def allows(text):
        turn = Message("assistant", "", tool_calls=(call("f", {"a": "TEXT"}),))
        return accepts(grammar, rig.written(turn).replace("TEXT", text))

    assert [length for length in range(most + 3) if allows("<" * length)] == list(range(least, most + 1))
    assert not any(allows(("é" * at + marker).ljust(most, "x")) for at in range(most))


def test_forced_text_survives_a_tokenizer_that_changes_it():
    class SentencePiece(ScriptedTokenizer):
        def encode(self, text, after):
            return super().encode(text.replace("▁", " "), after)

    matcher = Grammars(SentencePiece(adds_bos=False), ()).compiled(f"start: {literal('a▁b')}")
    assert bytes(matcher.compute_ff_tokens()).decode() == "a▁b"
