"""What a template writes for the assistant's turn in probe conversations, and ways to compare such texts."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import Any

from killcord.parsing.formats import ATOM, KEY, MARKER, Thinking
from killcord.prompting.rendering import CALLS, PROSE, QUESTION, THOUGHT, Renderer, switched
from killcord.values.messages import Message
from killcord.values.tools import Tool

KEYS, VALUES = ("qzkeya", "qzkeyb", "qzkeyc"), ("qzvaluea", "qzvalueb", "qzvaluec")
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in KEYS}
TOOLS = [Tool(call.name, "A probe.", {"type": "object", "properties": _PROPERTIES}) for call in CALLS]
_UNIT = re.compile(f"</{KEY}>|{ATOM.pattern}", re.DOTALL)


class Samples:
    def __init__(self, renderer: Renderer, ends: Collection[str]) -> None:
        """`ends` are the texts of the tokens that end a turn."""
        self._renderer = renderer
        self._end = re.compile("|".join([*map(re.escape, filter(None, ends)), r"\Z"]))
        tools = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
            }
            for t in TOOLS
        ]
        self._variables = switched(True) | ({"tools": tools} if renderer.tried(tools=tools) else {})
        self._opening = ""
        self._opening = self._find_opening()

    def turn(self, *arguments: Mapping[str, object], prose: str = "", thought: str = "") -> str:
        """As a model would write it, with a call for each of the arguments. Empty if the template refuses."""
        calls = tuple(
            replace(call, arguments=json.dumps(its)) for call, its in zip(CALLS, arguments, strict=False)
        )
        message = Message("assistant", prose, reasoning=thought, tool_calls=calls)
        text = self._after_question(message, add_generation_prompt=False).removeprefix(self._opening)
        end = self._end.search(text, max(0, text.rfind("qz")))
        return text[: end.start() if end else None]

    def prompt(self, **variables: Any) -> str | None:
        """What a prompt already has of the assistant's turn. None if the template refuses."""
        text = self._after_question(**variables)
        if not text:
            return None
        return text.rpartition(self._opening)[2] if self._opening and self._opening in text else ""

    def begins_with(self, text: str) -> bool:
        """Whether this is the last thing that a template writes before the model does."""
        return self._after_question().endswith(text)

    def begins_like(self, closing: str) -> bool:
        """Whether the turn's header is also in this text, perhaps after another marker."""
        header = MARKER.sub("", closing, 1).strip() or closing.strip()
        return self._opening.rstrip().endswith(header)

    def _after_question(self, *messages: Message, **variables: Any) -> str:
        return self._renderer.tried(*messages, **self._variables | variables).partition(QUESTION)[2]

    def _find_opening(self) -> str:
        """What stands between the question and anything that the model writes."""
        thinking = [self.turn(prose=PROSE, thought=THOUGHT), self.turn({}, thought=THOUGHT)]
        past = self._after_question(Message("assistant", PROSE), Message("user", "!"))
        texts = [text for text in (*thinking, self.turn(prose=PROSE), past) if PROSE in text]
        texts += [text for text in (thinking[1], self.turn({})) if CALLS[0].name in text]
        opening = reduce(common_start, texts or [""]).partition("qz")[0]
        unthinking = self._after_question(Message("assistant", PROSE), **switched(False))
        if PROSE in unthinking and MARKER.search(shared := common_start(opening, unthinking)):
            opening = shared
        prompt = self._after_question()
        if opening.startswith(prompt):
            opening = prompt
        if thought := next((text for text in thinking if THOUGHT in text), None):
            # A marker that every turn has may be the one that opens reasoning, or the start of it.
            rest, _, closing = thought.removeprefix(opening).partition(THOUGHT)
            last = _last_marker(opening)
            is_start = rest[:1].isalnum() and MARKER.fullmatch(last) and prompt != opening
            is_whole = not rest.strip() and closing.lstrip().startswith(prompt.removeprefix(opening).strip())
            opening = opening.removesuffix(last) if is_start or is_whole else opening
        return opening


def _last_marker(text: str) -> str:
    """With what follows it."""
    return next((text[marker.start() :] for marker in reversed([*MARKER.finditer(text)])), "")


def _common(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def common_start(first: str, second: str) -> str:
    """In whole markers and words."""
    return "".join(_common(_UNIT.findall(first), _UNIT.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_common(_UNIT.findall(first)[::-1], _UNIT.findall(second)[::-1])[::-1])


def past_empty_reasoning(text: str, thinking: Thinking | None) -> str:
    """Many templates write its markers, or one of them, into a turn that has none."""
    for marker in (thinking.open, thinking.close) if thinking else ():
        if text.lstrip().startswith(marker.strip()):
            text = text.lstrip().removeprefix(marker.strip()).lstrip("\n")
    return text
