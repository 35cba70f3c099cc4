"""Any ordinary conversation is served, whatever order of roles a template insists on."""

import re

import pytest

from chat.families import OWN, all_real_templates
from chat.rig import TOOLS, Rig, call, rig_of
from killcord import InvalidRequest, Message, Tool
from killcord.testing.vocabulary import CHATML

# System, user, assistant, an empty assistant, a call, and a result.
SHAPES = [
    "uu",
    "au",
    "sau",
    "uaau",
    "ueu",
    "s",
    "ua",
    "uasu",
    "ucu",
    "ucru",
    "ucrsu",
    "ru",
    "uaru",
    "ucrcrau",
]
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) or not m.content %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)


def conversation(shape):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    for at, kind in enumerate(shape):
        if kind == "c":
            yield Message("assistant", "", tool_calls=(call("get", {"a": f"text{at}"}, f"id{at}"),))
        elif kind == "r":
            yield Message("tool", f"text{at}", tool_call_id=f"id{at - 1}")
        else:
            yield Message(roles.get(kind, "assistant"), "" if kind == "e" else f"text{at}")


def assert_serves_every_shape(rig):
    for shape in SHAPES:
        text = rig.text(list(conversation(shape)), tools=TOOLS[1:] if {"c", "r"} & set(shape) else ())
        counts = [text.count(f"text{at}") for at, kind in enumerate(shape) if kind != "e"]
        assert set(counts) == {1}, shape


@all_real_templates
def test_a_real_template_serves_every_shape_and_loses_nothing(name):
    assert_serves_every_shape(rig_of(name))


@pytest.mark.parametrize("source", [ALTERNATING, OWN["Hermes"], OWN["Harmony"]], ids=range(3))
def test_our_templates_do_so_too(source):
    assert_serves_every_shape(Rig(source))


def test_neighbours_are_one_turn_unless_they_have_different_names():
    rig, named = rig_of("generic"), [Message("user", "a", name="x"), Message("user", "b", name="y")]
    assert "user\ntext0\ntext1<" in rig.text(list(conversation("uu")))
    assert rig.text(named).count("user\n") == 2
    assert "user\na\nb<" in Rig(ALTERNATING).text(named)


@pytest.mark.parametrize("name", ["Hermes", "generic"])
def test_what_may_be_called_changes_nothing_in_the_prompt(name):
    rig, deferred = rig_of(name), Tool("later", deferred=True)
    changes = [{"tool_choice": "none"}, {"allowed_tools": ["get"]}, {"tools": [deferred, *TOOLS]}]
    assert {rig.text(**{"tools": TOOLS} | change) for change in changes} == {rig.text(tools=TOOLS)}
    assert "later" in rig.prepare(tools=[deferred, *TOOLS]).expected.tools


@pytest.mark.parametrize(
    "options",
    [{"allowed_tools": ["x"]}, {"allowed_tools": "get"}, {"allowed_tools": [], "tool_choice": "required"}],
)
def test_allowed_tools_that_make_no_sense_are_refused(options):
    with pytest.raises(InvalidRequest) as refusal:
        rig_of("Hermes").text(tools=TOOLS, **options)
    assert refusal.value.field == "allowed_tools"


def test_a_call_that_is_repeated_with_the_same_result_gets_a_firmer_line():
    rounds = [(Message("assistant", "", tool_calls=(call(),)), Message("tool", text)) for text in "abb"]
    text = rig_of("generic").text([Message("user", "Go."), *sum(rounds, ())], tools=TOOLS)
    assert re.findall("Unless a step|Now answer", text) == ["Unless a step", "Unless a step", "Now answer"]
