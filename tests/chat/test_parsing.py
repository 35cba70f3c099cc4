"""Whatever a model writes, however it is cut: the same events, valid arguments, and no exception."""

import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import killcord
from chat.families import OWN, REASONING, own_templates
from chat.rig import QUESTION, TOOLS, Rig, call, calls_of, parsed, rig_of
from killcord import Message, Text, Tool, ToolArguments, ToolCallFinished, ToolCallStarted
from killcord.parsing.parser import Parser
from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import CHATML

CALL = '<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>'


def untagged(text):
    return re.sub("</?tool_call>", "", text)


def one_call(name, arguments=None):
    made = call() if arguments is None else call(arguments=arguments)
    return rig_of(name).written(Message("assistant", "", tool_calls=(made,)))


@own_templates
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_output_gives_the_same_events_however_it_is_split(name, data):
    rig = rig_of(name)
    whole = rig.written(Message("assistant", "Hm.", reasoning="So.", tool_calls=(call(),)))
    places = st.integers(0, len(whole))
    parts = st.one_of(
        st.just(whole),
        st.builds(lambda start, end: whole[:start] + whole[end:], places, places),
        st.builds(
            lambda at, junk: whole[:at] + junk + whole[at:], places, st.text("\"'\\u{}[],:<> \n1", max_size=3)
        ),
        st.sampled_from([*rig.format.written.split("\n"), " " * 40]),
        st.text(max_size=5),
    )
    text, cut = "".join(data.draw(st.lists(parts, max_size=3))), data.draw(st.booleans())
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    expected = rig.prepare(tools=TOOLS).expected
    events = parsed(expected, [text], cut)
    assert parsed(expected, text, cut) == events
    assert (
        parsed(expected, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], cut) == events
    )
    for before, event in zip(events, events[1:], strict=False):  # noqa: RUF007
        if isinstance(event, ToolCallFinished):
            assert before == ToolArguments(0, event.index, event.call.arguments)
            assert isinstance(json.loads(event.call.arguments), dict)


@pytest.mark.parametrize("name", REASONING)
def test_a_call_before_the_reasoning_closes_is_a_call(name):
    thinking = rig_of(name).format.thinking
    choice = rig_of(name).read(f"{thinking.open}Hm.{one_call(name)}{thinking.close}", tools=TOOLS)
    assert (choice.reasoning, choice.text, choice.tool_calls[0].arguments) == ("Hm.", "", call().arguments)


@own_templates
def test_a_call_cut_anywhere_is_not_finished(name):
    rig = rig_of(name)
    text = one_call(name, {"city": "é", "days": 1}).removesuffix(rig.format.usual.after).encode()
    for length in range(1, len(text)):
        choice = rig.read(text[:length], last="max_tokens", tools=TOOLS)
        assert (choice.tool_calls, choice.finished.reason) == ((), "length")


@own_templates
def test_a_call_that_the_model_leaves_unfinished_comes_as_text(name):
    text = one_call(name).partition("Paulo")[0]
    choice = rig_of(name).read(text, tools=TOOLS)
    assert (choice.tool_calls, choice.finished.cause) == ((), "malformed_call")
    assert re.search("(?s)get_weather.*city.*São", choice.text)
    assert not re.search(r"<[|｜]|<tool_call>|\[[A-Z]", choice.text)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>oops</tool_call>",
        CALL.replace("1", "01"),
        CALL.replace("1", "[" * 99 + "]" * 99),
        CALL.replace("}}", "} oops}"),
        "a <b> and <tool_cal \n",
    ],
)
def test_malformed_output_is_not_lost(text):
    choice = rig_of("Hermes").read(text, tools=TOOLS)
    assert (choice.text, choice.tool_calls) == (untagged(text), ())


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("Hermes", '<tool_call>{"name":"get"}</tool_call>', {}),
        ("Hermes", '<tool_call>{ "name" : "get","arguments":{"a":"x\ny\\d",}}', {"a": "x\ny\\d"}),
        ("Qwen XML", "<function=get><parameter=a>[1]</parameter></function>", {"a": [1]}),
        (
            "GLM",
            "<tool_call>get\n<arg_key>a</arg_key>\n<arg_value>NaN</arg_value>\n</tool_call>",
            {"a": "NaN"},
        ),
        (
            "LFM2",
            "<|tool_call_start|>[get(a='it\\'s', b=(True, None))]<|tool_call_end|>",
            {"a": "it's", "b": [True, None]},
        ),
        ("Harmony", " to=functions.get<|channel|>commentary<|message|>{}", {}),
        ("Mistral with ids", "[TOOL_CALLS]get[ARGS]{}", {}),
    ],
)
def test_the_ways_in_which_models_stray_from_their_format(name, text, arguments):
    choice = rig_of(name).read(text, tools=TOOLS)
    assert (choice.text, calls_of(choice)) == ("", [("get", arguments)])


def test_bare_json_is_a_call_only_if_it_names_a_tool():
    text = '{"name": "Bob", "parameters": {}}'
    assert rig_of("Llama 3").read(text, tools=TOOLS).text == text


@own_templates
def test_arguments_stream(name):
    parser = Parser(rig_of(name).prepare(tools=TOOLS).expected, 0, "u")
    events = parser.feed(one_call(name).partition("Paulo")[0])
    assert events[-1][0] == ToolArguments(0, 0, '{"city": "São \\"')


def test_none_and_one_at_a_time_hold():
    rig = rig_of("Hermes")
    choice = rig.read(f"Well.{CALL}", tools=TOOLS, tool_choice="none")
    assert (choice.text, choice.tool_calls, choice.finished.cause) == ("Well.", (), "end_of_turn")
    choice = rig.read(CALL * 2, tools=TOOLS, parallel_tool_calls=False)
    assert [type(event) for event in choice.events[:-1]] == [ToolCallStarted, ToolArguments, ToolCallFinished]
    assert choice.finished.cause == "tool_calls"


def test_ids_differ_between_calls_and_choices():
    ids = [
        c.id
        for unique in "ab"
        for c in rig_of("Hermes").read(CALL * 2, tools=TOOLS, unique=unique).tool_calls
    ]
    assert len(set(ids)) == 4


def test_stop_strings_and_logprobs_concern_only_the_answer():
    thought = "<think>\na 1!\n</think>"
    choice = rig_of("Hermes").read(f"{thought}\n\nNé{CALL}so 1! no", tools=TOOLS, stop="1", logprobs=0)
    assert (choice.reasoning, choice.text, len(choice.tool_calls)) == ("a 1!", "Néso ", 1)
    assert b"".join(logprob.piece for logprob in choice.logprobs).decode() == choice.text
    assert (choice.finished.cause, choice.finished.usage.reasoning_tokens) == ("stop_string", len(thought))


def test_a_plain_chat_is_not_parsed():
    text = f" <think>a</think>\n{CALL} "
    assert rig_of("generic").prepare().expected is None
    assert rig_of("generic").read(text).events[0] == Text(0, text)


def test_a_prompt_that_opens_the_reasoning():
    rig = Rig(CHATML + "<think>{{ '\n' }}{# </think> #}")
    choice = rig.read("\nHm.</think>Yes.")
    assert (choice.reasoning, choice.text) == ("Hm.", "Yes.")
    assert rig.text(reasoning=False).endswith("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    "last", [Message("assistant", "", reasoning="Well"), Message("assistant", "<think>Well")]
)
def test_a_prefill_may_end_inside_the_reasoning(last):
    rig, messages = rig_of("Hermes"), [QUESTION, last]
    assert rig.text(messages, continue_last=True).endswith("assistant\n<think>\nWell")
    choice = rig.read(", yes.</think>Yes.", messages, continue_last=True)
    assert (choice.reasoning, choice.text) == (", yes.", "Yes.")


def test_a_typed_marker_does_not_open_the_reasoning():
    rig = Rig("{{ messages[-1].content }}{# [TOOL_CALLS] [ARGS] [THINK] [/THINK] #}")
    assert rig.read("Yes.", [Message("user", "[THINK]")]).text == "Yes."


@pytest.mark.parametrize("name", ["Hermes", "Qwen XML", "GLM", "Gemma 4", "LFM2"])
def test_ten_times_the_argument_is_ten_times_the_work(name):
    def work(size):
        text = one_call(name, {"city": 'x = "<a>"\n' * size, "tags": ["ab"] * size})
        parser = Parser(rig_of(name).prepare(tools=TOOLS).expected, 0, "u")
        steps, held = [], 0
        sys.setprofile(lambda *_: steps.append(None))
        try:
            for at in range(0, len(text), 4):
                parser.feed(text[at : at + 4])
                held = max(held, len(parser._scanner._text))
        finally:
            sys.setprofile(None)
        assert parser.finished_calls == 1
        return len(steps), held

    (small, _), (large, held) = work(50), work(500)
    assert large < 11 * small
    assert held < 100  # so no step can look at much


async def test_reasoning_sent_back_with_a_result_reaches_the_template():
    backend = ScriptedBackend(f"<think>\nLook.\n</think>\n\n{CALL}", chat_template=OWN["Hermes"])
    messages = [{"role": "user", "content": "Time?"}]
    async with killcord.open_engine(backend) as engine:
        for _ in range(2):
            async with engine.chat(messages, tools=[Tool("get", "", {"type": "object"})]) as reply:
                result = await reply.collect()
            (made,) = result.tool_calls
            function = {"name": made.name, "arguments": made.arguments}
            calls = [{"id": made.id, "type": "function", "function": function}]
            messages += [
                {"role": "assistant", "reasoning_content": result.reasoning, "tool_calls": calls},
                {"role": "tool", "tool_call_id": made.id, "content": "noon"},
            ]
    first, second = map(backend.tokenizer.decode, backend.prompts)
    assert second.startswith(f"{first}<think>\nLook.\n</think>\n\n{CALL}<|im_end|>")
    assert result.usage.cached_tokens > len(backend.prompts[0])


def test_a_harmony_prompt_ends_as_reasoning_does_and_still_leaves_it_open():
    rig = Rig("{# <|channel|>analysis<|message|> #}{{ messages[0].content }}<|end|><|start|>assistant")
    assert rig.prepare().expected.start == "undecided"
    assert rig.text(reasoning=False).endswith("<|channel|>analysis<|message|><|end|><|start|>assistant")


@pytest.mark.parametrize("stop", [(), "yes"])
def test_no_call_follows_a_malformed_one(stop):
    rest = CALL.replace("1", "yes") + CALL
    choice = rig_of("Hermes").read(CALL + rest, tools=TOOLS, stop=stop)
    assert (choice.text, len(choice.tool_calls)) == (untagged(rest.partition("yes")[0] if stop else rest), 1)
    assert (choice.finished.cause, choice.finished.stop_string) == ("malformed_call", None)


@pytest.mark.parametrize("name", ["Qwen XML", "GLM"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"], "enum": ["None", "Low"]}, "None", "None"),
        ({"type": ["string", "null"], "enum": ["Low"]}, "null", "null"),
        ({"anyOf": [{"enum": ["None"]}, {"type": "null"}]}, "None", "None"),
        ({"enum": ["None", None]}, "null", None),
        ({"enum": ["1", 2]}, "1", "1"),
    ],
)
def test_between_tags_an_enums_string_comes_before_a_constant(name, schema, text, value):
    tools = [Tool("get_weather", "", {"properties": {"a": schema}}, strict=True)]
    choice = rig_of(name).read(one_call(name, {"a": text}), tools=tools)
    assert calls_of(choice) == [("get_weather", {"a": value})]


@own_templates
def test_a_reply_that_is_cut_short_anywhere_has_no_part_of_a_marker(name):
    rig = rig_of(name)
    calls = (call("get", {}), call("get", {"a": 1}))[: 1 if rig.format.usual.between is None else 2]
    thought = "Hm" if rig.format.thinking else ""
    whole = rig.written(Message("assistant", "", reasoning=thought, tool_calls=calls)).encode()
    for length in range(1, len(whole)):
        choice = rig.read(whole[:length], last="max_tokens", tools=TOOLS)
        assert (choice.text.strip(), thought.startswith(choice.reasoning.strip())) == ("", True), whole[
            :length
        ]


def test_what_only_looked_like_a_marker_stays_in_an_answer_that_is_cut_short():
    assert rig_of("Hermes").read("a <b", last="max_tokens", tools=TOOLS).text == "a <b"
    assert rig_of("Hermes").read("<", last="max_tokens").text == "<"
