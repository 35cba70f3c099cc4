"""A call is held to its schema from where it begins, in any spelling, and no marker reaches an answer."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import killcord
from chat.families import own_templates
from chat.rig import QUESTION, SCHEMA, TOOLS, accepts, call, calls_of, rig_of
from killcord import InvalidRequest, Message, Tool
from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import TOOL_TEMPLATE
from support.engines import HI, collect
from support.processes import grammar_processes

OSLO = {"city": "Oslo", "days": 1}
JSON, TIGHT = json.dumps(OSLO), json.dumps(OSLO, separators=(",", ":"))
NAMED = f'{{"name": "get_weather", "arguments": {JSON}}}'
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("Hermes", f"<tool_call>[{NAMED},\n{NAMED}]</tool_call>", 2),
        ("Hermes", f'<tool_call>{{"arguments": {JSON}, "name": "get_weather"}}</tool_call>', 1),
        (
            "Hermes",
            '<tool_call>{"name":"get_weather","arguments":{ "days":1,\n"city":"Osl\\u006f"}}</tool_call>\n',
            1,
        ),
        ("Mistral list", f"[TOOL_CALLS][{NAMED}]", 1),
        ("Mistral list", f"[TOOL_CALLS]{NAMED}", 1),
        ("Llama 3", f'{{"type": "function", "name": "get_weather", "parameters": {TIGHT}}}', 1),
        ("Harmony", f"<|channel|>analysis to=functions.get_weather code<|message|>{TIGHT}", 1),
        ("Harmony", f" to=functions.get_weather<|channel|>analysis<|constrain|>json<|message|>{TIGHT}", 1),
        ("Harmony", f"<|channel|>commentary<|channel|>commentary to=get_weather<|message|>{TIGHT}", 1),
        ("Harmony", f"<|channel|>final to=functions.get_weather <|constrain|> json<|message|>{JSON}", 1),
    ],
)
def test_a_models_own_spelling_is_left_alone(name, text, count):
    choice, was_pushed, _ = rig_of(name).generate(text, tools=TOOLS)
    assert (choice.text, calls_of(choice), was_pushed) == ("", [("get_weather", OSLO)] * count, False)


def test_arguments_in_a_string_are_read():
    text = f'<tool_call>{{"name": "get_weather", "arguments": {json.dumps(JSON)}}}</tool_call>'
    assert calls_of(rig_of("Hermes").read(text, tools=TOOLS)) == [("get_weather", OSLO)]


@pytest.mark.parametrize("name", ["generic", "Mistral", "Mistral list", "Llama 3", "Harmony", "DeepSeek"])
@pytest.mark.parametrize("wrong", [{"properties": OSLO}, {"city": "Oslo"}, OSLO | {"days": 0}], ids=str)
def test_a_call_that_is_not_strict_fits_its_schema_too(name, wrong):
    rig = rig_of(name)
    text = rig.written(Message("assistant", "So.", tool_calls=(call(arguments=wrong),)))
    choice, was_pushed, _ = rig.generate(text, tools=TOOLS)
    ((called, arguments),) = calls_of(choice)
    assert (choice.text, called, was_pushed) == ("So.", "get_weather", True)
    jsonschema.validate(arguments, SCHEMA)


@own_templates
def test_only_an_allowed_tool_is_called(name):
    rig = rig_of(name)
    text = rig.written(Message("assistant", "", tool_calls=(call("tool_name", {}),)))
    choice = rig.generate(text, tools=TOOLS, allowed_tools=["get"]).choice
    assert calls_of(choice) == ([] if name == "Llama 3" else [("get", {})])  # whose calls are bare JSON


@own_templates
def test_prose_asks_nothing_of_the_grammar(name):
    rig, prose = rig_of(name), 'Send to=get a <b> or {"name": 1}.'
    choice, _, questions = rig.generate(rig.format.answer + prose, tools=TOOLS)
    assert (choice.text, questions) == (prose, 0)


@pytest.mark.parametrize("sketch", ['{"name": "x", "arguments": {}}', '{"name": "get_weather"}</tool_call>'])
def test_reasoning_may_speak_of_a_marker(sketch):
    thought = f"I could write <tool_call>{sketch}."
    choice, _, questions = rig_of("Hermes").generate(f"<think>{thought}</think>No.", tools=TOOLS)
    assert (choice.reasoning, choice.text, questions) == (thought, "No.", 0)


@pytest.mark.parametrize(
    "options", [{}, {"reasoning": False}, {"tools": TOOLS}], ids=["plain", "off", "tools"]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Gemma 4", "Hi<|channel>thought\n<channel|>"),
        ("Gemma 4", "Hi<channel|>"),
        ("Gemma 4", 'H<|"|>i<tool_call|><|channel>'),
        ("Hermes", "Hi</think>"),
        ("Harmony", "<|channel|>final <|constrain|>json<|message|>Hi<|end|>"),
        ("Harmony", f"<|channel|>notes<|message|>H{NEXT}<|channel|>final<|message|>i<|channel|>"),
        ("Harmony", "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Hi"),
    ],
)
def test_no_marker_reaches_the_answer(name, text, options):
    rig = rig_of(name)
    assert rig.read(text, **options).text == rig.read(rig.tokens(text), **options).text == "Hi"


@pytest.mark.parametrize("name", ["Gemma 4", "Harmony", "DeepSeek", "Mistral with ids"])
@given(data=st.data())
def test_no_run_of_markers_reaches_the_answer(name, data):
    rig = rig_of(name)
    parts = data.draw(st.lists(st.sampled_from([*rig.markers, "a", " ", "get", "{}"]), max_size=8))
    text = rig.read(rig.tokens("".join(parts)), tools=TOOLS).text
    assert not [marker for marker in rig.markers if marker in text]


def test_without_tools_a_calls_tags_are_the_callers_own():
    text = f"<tool_call>{NAMED}</tool_call>"
    assert rig_of("Hermes").read(text).text == text


async def test_prose_starts_no_process_and_a_call_wakes_the_grammar_from_a_shortlist():
    script = [
        "<tool_call",
        '>{"nam',
        'e": "get_weather", "arguments": {"days": 1, "city": "Oslo"}}',
        "</tool_call>",
    ]
    backend = ScriptedBackend(
        lambda prompt: script if "Call" in prompt else "Hello.", chat_template=TOOL_TEMPLATE
    )
    for piece in script:
        backend.tokenizer.token_for(piece.encode())
    async with killcord.open_engine(backend, device_sampling=True) as engine:
        assert (await collect(engine.chat(HI, tools=TOOLS))).text == "Hello."
        assert not grammar_processes()
        result = await collect(engine.chat([Message("user", "Call.")], tools=TOOLS, n=12))
    assert [calls_of(choice) for choice in result.choices] == [[("get_weather", OSLO)]] * 12


async def test_a_model_that_may_not_call_gets_another_token():
    backend = ScriptedBackend(["<tool_call>", "Fine."], chat_template=TOOL_TEMPLATE)
    async with killcord.open_engine(backend) as engine:
        result = await collect(engine.chat(HI, tools=TOOLS, tool_choice="none"))
    assert (result.text[1:], result.tool_calls) == ("Fine.", ())


PATCHES = r"""
start: "*** Begin" LF hunk+ "*** End"  // as a coding agent's
hunk: "@@ " /"[a-z\\]+"/ LF (("+" | "-") /(.*)/ LF)+ | "n"i INT "\t" "!".."#"
%import common.LF
%import common (INT)
"""


@pytest.mark.parametrize("name", ["Hermes", "Qwen XML", "Gemma 4"])
def test_a_lark_grammar_holds_inside_a_string(name):
    rig = rig_of(name)
    schema = {"properties": {"input": {"type": "string", "x-lark": PATCHES}}, "required": ["input"]}
    options = {"tools": [Tool("patch", "", schema, strict=True)], "tool_choice": "required"}
    grammar = rig.grammar(**options)
    call_with = rig.written(Message("assistant", "", tool_calls=(call("patch", {"input": "X"}),)))

    def text(value):
        spelled = next(form for form in ('"X"', '<|"|>X<|"|>', "X") if form in call_with)
        return call_with.replace(spelled, json.dumps(value, ensure_ascii=False))

    for good in ('@@ "a\\b"\n+x = "é"\t\\n\n-\n', 'N12\t"'):
        whole = f"*** Begin\n{good}*** End"
        assert accepts(grammar, text(whole))
        assert calls_of(rig.read(text(whole), **options)) == [("patch", {"input": whole})]
    for bad in ("", '@@ "a"\nx\n', '@@ "a\nb"\n+\n', "n1\t$"):
        assert not accepts(grammar, text(f"*** Begin\n{bad}*** End"))
    assert "x-lark" not in rig.text(**options)


def test_a_lark_grammars_terminals_have_nothing_ignored_inside():
    definition = r"""
    start: (pair ";")+
    ?pair: NAME "=" (ESCAPED_STRING | /\d{1,2}?/) -> entry
    NAME.2: "x" /[a-z]/~1..2
    %import common (WS, ESCAPED_STRING)
    %ignore WS
    """
    tool = Tool("f", "", {"properties": {"a": {"x-lark": definition}}}, strict=True)
    rig = rig_of("Hermes")
    grammar = rig.grammar(tools=[tool], tool_choice="required")
    values = [' xa = "b;"\n;xbc=12 ;', "x a=1;", "xa=1 2;", "xa=123;"]
    texts = [rig.written(Message("assistant", "", tool_calls=(call("f", {"a": value}),))) for value in values]
    assert [accepts(grammar, text) for text in texts] == [True, False, False, False]


@pytest.mark.parametrize(
    "definition", ['start: "a"\n}\nother: "b"', "start: <|im_end|>", "start: %json {}", 7]
)
def test_a_lark_grammar_cannot_leave_its_string(definition):
    tool = Tool("f", "", {"properties": {"a": {"type": "string", "x-lark": definition}}}, strict=True)
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        rig_of("Hermes").grammar([QUESTION], tools=[tool])


@pytest.mark.parametrize(
    "text", ["Use the <think> tag. More.", 's.split("</think>")[1]', "<b><think></think></b>"]
)
def test_an_answer_may_speak_of_the_tags_of_reasoning(text):
    rig = rig_of("Hermes")
    choice = rig.read(f"<think>\nHm.\n</think>\n\n{text}")
    assert (choice.reasoning.strip(), choice.text) == ("Hm.", text)


_PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


@pytest.mark.parametrize("name", ["Hermes", "Qwen XML", "GLM", "Gemma 4", "Python"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"h": {"type": "object"}}}, {"h": {"k": "x", "m": {"n": [1, "y"]}}}),
        ({"properties": {"h": {}}}, {"h": [{"k": "x"}]}),
        (_PAIR | {"additionalProperties": True}, {"c": "x", "b": 1, "a": 2}),
        ({"properties": {"o": _PAIR}}, {"o": {"b": 1, "a": 2}}),
        ({"properties": {"o": {"type": "array", "items": _PAIR}}}, {"o": [{"b": 1, "a": 2}]}),
    ],
    ids=["any object", "any value", "further keys", "nested order", "order in a list"],
)
def test_a_call_that_fits_its_schema_is_left_as_the_family_writes_it(name, schema, arguments):
    rig, tools = rig_of(name), [Tool("f", "", {"type": "object", **schema})]
    text = rig.written(Message("assistant", "", tool_calls=[call("f", arguments)]))
    choice, was_pushed, _ = rig.generate(text, tools=tools)
    assert (calls_of(choice), was_pushed) == ([("f", arguments)], False)
