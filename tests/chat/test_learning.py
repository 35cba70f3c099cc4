"""Formats are learnt from templates: those of real models, and of families that do not exist."""

import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import killcord
from chat.families import OWN, all_real_templates
from chat.rig import (
    ARGUMENTS,
    QUESTION,
    STRICT,
    TOOLS,
    TURN_ENDS,
    Rig,
    accepts,
    call,
    calls_of,
    parsed,
    results,
    rig_of,
)
from killcord import Choice, Message
from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import CHATML

THOUGHT = "Hm, a < b."
# Some templates escape no quote, and one leaves nulls out. Nobody could read those back.
PLAIN = {key: value for key, value in ARGUMENTS.items() if value} | {"city": "São <b>&\n {x}"}
SHORT = {"city": "é", "days": 3}

WRITE_NO_CALLS = ("SmolLM3", "gemma-2", "Phi-3.5", "rwkv")
LIST_NO_TOOLS = (*WRITE_NO_CALLS, "DeepSeek-V3.1", "R1-Distill")
ONE_CALL_A_TURN = ("meta-llama", "gpt-oss", "GigaChat")
DO_NOT_REASON = (
    *(
        "Mistral-Small",
        "Nemo-Instruct",
        "Devstral",
        "Qwen2.5",
        "Qwen3-Coder",
        "gemma-2",
        "meta-llama",
        "Phi-3.5",
    ),
    *("r-plus", "GigaChat", "Kimi-K2-Instruct", "moonshotai", "LFM2-8B", "MiMo", "MiniMax-M1", "Hermes"),
    *("firefunction", "granite-4", "functionary", "Apriel-1.5"),
)
# What these write around reasoning, which their templates leave out of a past turn. The rest have <think>.
DROPPED = {
    "Apriel-1.6": ("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
    "llm-jp": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}
# These have the results in the same turn as the calls.
RESULTS_BEGIN = re.compile(
    r"(?<=tools_suffix\|>)\[|<\|message_sep\|>\n\nfunction result|\n\nUser:|<\|START_OF_TURN_TOKEN\|>"
)


def is_among(name, parts):
    return any(part in name for part in parts)


def calling(arguments, several, reasoning=""):
    calls = call(arguments=arguments, id_="abcdefgh1"), call("get", {}, "abcdefgh2")
    return Message("assistant", "", reasoning=reasoning, tool_calls=calls[: 1 + several])


def reply_for(name, turn):
    """What the model would have generated, cut from the prompt that has the turn and its results."""
    rig = rig_of(name)
    prompt = rig.text(tools=TOOLS, reasoning=True)
    whole = rig.text([QUESTION, turn, *results(turn.tool_calls)], tools=TOOLS, reasoning=True)
    shared = next(prompt[:end] for end in range(len(prompt), -1, -1) if whole.startswith(prompt[:end]))
    shared = re.sub(r"<[^<>]*\Z", "", shared)
    text = whole.removeprefix(shared).removeprefix("<|CHATBOT_TOKEN|>")
    text = RESULTS_BEGIN.split(TURN_ENDS.split(text)[0])[0]
    if turn.reasoning not in text:
        opening, closing = next((DROPPED[part] for part in DROPPED if part in name), ("<think>", "</think>"))
        opened = prompt.rstrip().endswith(opening.strip())
        text = ("" if opened else opening) + turn.reasoning + closing + text.removeprefix(closing)
    return text


def assert_round_trip(rig, turn, text, **options):
    """Through the grammars too, which must leave the model's own spelling alone."""
    choice, was_pushed, _ = rig.generate(text, tools=TOOLS, **options)
    assert (choice.reasoning, choice.text, calls_of(choice)) == (turn.reasoning, turn.content, calls_of(turn))
    assert (choice.finished.cause, was_pushed) == ("tool_calls", False)
    assert turn.content or accepts(rig.grammar(tools=STRICT, tool_choice="required", **options), text)


def assert_any_split(rig, turn, text, **options):
    expected = rig.prepare(tools=TOOLS, **options).expected
    events = parsed(expected, [text])
    assert calls_of(Choice(tuple(events))) == calls_of(turn)
    for at in range(1, len(text)):
        assert parsed(expected, [text[:at], text[at:]]) == events


@all_real_templates
def test_a_real_template_round_trips_in_its_own_syntax(name):
    rig, several = rig_of(name), not is_among(name, ONE_CALL_A_TURN)
    assert (rig.format.name == "generic") == is_among(name, WRITE_NO_CALLS)
    assert rig.prompter.learnt.problem is None
    thought = "" if is_among(name, DO_NOT_REASON) else THOUGHT
    turn = calling(PLAIN, several, thought)
    assert_round_trip(rig, turn, reply_for(name, turn), reasoning=True)
    short = calling(SHORT, several, thought)
    assert_any_split(rig, short, reply_for(name, short), reasoning=True)

    both = calling(SHORT, True, thought)
    prompt = rig.text([QUESTION, both, *results(both.tool_calls)], tools=TOOLS)
    assert [prompt.count(f"result of {made.id}") for made in both.tool_calls] == [1, 1]
    assert ("The tool returned" in prompt) == is_among(name, WRITE_NO_CALLS)
    assert ("To call tools, reply" in prompt) == is_among(name, LIST_NO_TOOLS)


@all_real_templates
def test_a_real_templates_answer_comes_without_its_markers(name):
    rig = rig_of(name)
    prompt = rig.text(reasoning=False)
    whole = rig.text([QUESTION, Message("assistant", "Sunny."), QUESTION], reasoning=False)
    before, _, after = whole.partition("Sunny.")
    opening = before.removeprefix(prompt) if before.startswith(prompt) else rig.format.answer
    ending = re.split(r"<\|\w+\|>user", TURN_ENDS.split(after)[0])[0] if rig.format.answer else ""
    assert rig.read(f"{opening}Sunny.{ending}", reasoning=False).text.strip() == "Sunny."


@st.composite
def families(draw):
    """A template that is put together from invented markers, and the ways of real ones."""
    words = iter(draw(st.permutations(["act", "do", "fn", "go", "key", "use", "val", "ask", "hmm"])))
    opening, closing = draw(
        st.sampled_from(
            [("<{}>", "</{}>"), ("<|{}_in|>", "<|{}_out|>"), ("<x:{}>", "</x:{}>"), ("[{}]", "[/{}]")]
        )
    )
    gap = draw(st.sampled_from(["", "\n"]))

    def pair():
        word = next(words).upper() if opening[0] == "[" else next(words)
        return opening.format(word), closing.format(word)

    def text(fixed):
        return "{{ " + repr(fixed) + " }}"

    name, arguments = "{{ c.function.name }}", "c.function.arguments"
    (start, end), (key, key_end), (value, value_end) = pair(), pair(), pair()
    as_json = "{{ " + arguments + draw(st.sampled_from([" | tojson }}", " | tojson(indent=2) }}"]))
    name_key, arguments_key = draw(st.sampled_from([("name", "arguments"), ("tool", "input")]))
    named, argued = text(f'"{name_key}": "') + name + '"', text(f'"{arguments_key}": ') + as_json
    bare = "{{ v if v is string else v" + draw(st.sampled_from([" | tojson }}", " }}"]))
    each = "{% for k, v in " + arguments + " | items %}"
    body = draw(
        st.sampled_from(
            [
                text("{") + named + ", " + argued + text("}"),
                text("{") + argued + ", " + named + text("}"),
                text('{"') + name + '": ' + as_json + text("}"),
                name + key + as_json,
                "{{ c.id }}" + key + name + value + as_json,
                name + ":{{ loop.index }}" + key + as_json,
                name
                + each
                + text(gap + key)
                + "{{ k }}"
                + key_end
                + value
                + bare
                + value_end
                + "{% endfor %}",
                f'<f n="{name}">'
                + each
                + '<p n="{{ k }}">'
                + text(gap)
                + bare
                + text(f"{gap}</p>")
                + "{% endfor %}</f>",
                name
                + "("
                + each
                + "{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}{% endfor %})",
            ]
        )
    )
    before, between, after = "", gap, ""
    layout = draw(st.sampled_from(["each", "section", "list"]))
    if layout == "list" and (body.endswith(")") or body.startswith(text("{")[:5])):
        before, between, after = f"{start}[", ", ", f"]{end}"
    else:
        body = text(start + gap) + body + text(gap + end)
        if layout != "each":
            before, after = (marker + gap for marker in pair())
    think = draw(st.sampled_from([None, pair()]))
    thought = text(think[0] + gap) + "{{ m.reasoning_content }}" + text(gap + think[1] + gap) if think else ""
    return think, (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + text(before)
        + "{% for c in m.tool_calls %}{{ " + repr(between) + " if not loop.first }}" + body + "{% endfor %}"
        + text(after) + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}"
        + (text(think[0] + gap) if think and draw(st.booleans()) else "") + "{% endif %}"
    )  # fmt: skip


@settings(max_examples=25)
@given(families())
def test_an_invented_family_round_trips(family):
    think, source = family
    rig, thought = Rig(source), THOUGHT if think else ""
    assert (rig.prompter.learnt.problem, rig.format.name != "generic") == (None, True)
    turn, short = calling(ARGUMENTS, True, thought), calling(SHORT, True, thought)
    assert_round_trip(rig, turn, rig.written(turn))
    assert_any_split(rig, short, rig.written(short))
    assert "tool\nresult of abcdefgh2" in rig.text([QUESTION, turn, *results(turn.tool_calls)], tools=TOOLS)


async def test_calls_that_cannot_be_learnt_get_the_generic_format_and_a_warning(caplog):
    calls = "{% for c in message.tool_calls or [] %}{{ c.function.name }} "
    calls += "{{ c.function.arguments.values() | join }}"
    source = CHATML.replace("<|im_end|>", calls + "{% endfor %}<|im_end|>")
    backend = ScriptedBackend('<tool_call>{"name": "get", "arguments": {}}</tool_call>', chat_template=source)
    async with killcord.open_engine(backend) as engine, engine.chat([QUESTION], tools=TOOLS) as reply:
        assert (engine.info.format, calls_of(await reply.collect())) == ("generic", [("get", {})])
    (record,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "generic format" in record.getMessage()


@pytest.mark.parametrize(
    ("name", "settings", "described", "cap"),
    [
        ("generic", {}, "generic", 8192),
        ("Python", {}, "Python after <|call_start|>", 8192),
        ("GLM", {}, "tags after <tool_call>, reasoning after <think>", 32768),
        ("Hermes", {"default_max_tokens": 8192}, "JSON after <tool_call>, reasoning after <think>", 8192),
    ],
)
async def test_the_engine_names_the_format_and_gives_reasoning_a_higher_cap(name, settings, described, cap):
    async with killcord.open_engine(ScriptedBackend(chat_template=OWN[name]), **settings) as engine:
        assert (engine.info.format, engine.info.default_max_tokens) == (described, cap)


@pytest.mark.parametrize(
    "call", ["{{ c.function.arguments | tojson }} -> NAME", "NAME({{ c.function.arguments | tojson }})"]
)
def test_calls_that_begin_as_prose_does_are_not_learnt(call):
    calls = "{% for c in message.tool_calls or [] %}" + call.replace("NAME", "{{ c.function.name }}")
    rig = Rig(CHATML.replace("<|im_end|>", calls + "{% endfor %}<|im_end|>"))
    assert (rig.format.name, rig.prompter.learnt.problem) == ("generic", "nothing tells its calls from prose")
