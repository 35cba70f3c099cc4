"""Learns a model's format from its template: render probes, compare them, and parse the result back."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from killcord.parsing.families import GENERIC, HARMONY, HARMONY_SIGN, NEXT_MESSAGE, THINKING, UNWRITTEN
from killcord.parsing.formats import Format, Thinking
from killcord.parsing.parser import Parser, ReplyShape
from killcord.parsing.syntax import Syntax
from killcord.prompting.learning.calls import Unlearnable, with_calls, writes_calls
from killcord.prompting.learning.prose import thinking_by_effort, with_prose
from killcord.prompting.learning.samples import KEYS, VALUES, Samples
from killcord.prompting.rendering import CALLS, Renderer
from killcord.values.events import Text, ToolCallFinished
from killcord.values.tools import Tool

_ARGUMENTS = ({KEYS[0]: "two words", KEYS[1]: [12, {"on": True}], KEYS[2]: VALUES[0]}, {KEYS[0]: "a"})
_SCHEMA = {"properties": {KEYS[0]: {"type": "string"}, KEYS[1]: {"type": "array"}}}


class Learnt(NamedTuple):
    format: Format = GENERIC
    reasons: bool = False  # Some templates of models that do not still know the closing marker, to strip it.
    other_thinking: tuple[Thinking, ...] = ()
    problem: str | None = None  # why the template's own calls are not used

    @property
    def description(self) -> str:
        thinking = self.format.thinking
        reasoning = f", reasoning after {thinking.open.strip()}" if thinking and self.reasons else ""
        return self.format.name + reasoning


def learn(renderer: Renderer, source: str, ends: Collection[str]) -> Learnt:
    """`ends` are the texts of the tokens that end a turn."""
    samples = Samples(renderer, ends)
    if HARMONY_SIGN in source:
        between = NEXT_MESSAGE if CALLS[1].name in samples.turn({}, {}) else None
        spellings = tuple(replace(one, between=between) for one in HARMONY.spellings)
        return Learnt(replace(HARMONY, spellings=spellings), True)
    problem = None
    if writes_calls(samples):
        format_ = with_prose(GENERIC, samples, source)
        try:
            format_ = _checked(with_calls(format_, samples), samples)
        except Unlearnable as error:
            problem = str(error)
    else:
        known = next((entry for sign, entry in UNWRITTEN.items() if sign in source), GENERIC)
        format_ = with_prose(known, samples, source)
    thinking = format_.thinking
    reasons = thinking is not None and (thinking not in THINKING or thinking.open.strip() in source)
    others = thinking_by_effort(samples, thinking) if thinking else []
    return Learnt(replace(format_, id_length=renderer.id_length), reasons, tuple(others), problem)


def _checked(format_: Format, samples: Samples) -> Format:
    given = _ARGUMENTS[: 1 if format_.usual.between is None else 2]
    tools = {call.name: Tool(call.name, "", _SCHEMA) for call in CALLS}
    parser = Parser(ReplyShape(Syntax(format_), "undecided", tools), 0, "")
    events = [event for event, _ in parser.feed(samples.turn(*given)) + parser.end(cut=False)]
    calls = [(e.call.name, json.loads(e.call.arguments)) for e in events if isinstance(e, ToolCallFinished)]
    has_text = any(isinstance(event, Text) and event.text.strip() for event in events)
    if has_text or calls != list(zip(tools, given, strict=False)):
        raise Unlearnable("its calls do not read back as they were written")
    return format_
