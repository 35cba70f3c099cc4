"""A chat request -> the text of its prompt, and what to expect of the reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from killcord.parsing.formats import Format
from killcord.parsing.parser import ReplyShape, Start
from killcord.parsing.syntax import Syntax
from killcord.prompting.markers import Markers, unescape
from killcord.prompting.rendering import Renderer, switched
from killcord.prompting.turns import Turns
from killcord.values.messages import Message
from killcord.values.requests import ChatRequest

_LONGEST_OPENING = 96  # of what a template writes about reasoning after it has opened the reply


@dataclass(frozen=True, slots=True)
class Chat:
    text: str  # in which what was typed is escaped
    history: tuple[Message, ...]  # without a last message that is to be continued
    reply_length: int  # of the text's end, which is already part of the reply
    expected: ReplyShape


class Chats:
    def __init__(
        self, renderer: Renderer, syntaxes: Sequence[Syntax], reasons: bool, markers: Markers
    ) -> None:
        """The usual syntax first, and then any that open reasoning with another marker."""
        self._format = syntaxes[0].format
        self.turns = Turns(renderer, self._format, markers)
        self._syntaxes = syntaxes
        self._markers = markers
        self._reasons = reasons

    def write(self, request: ChatRequest, now: datetime) -> Chat:
        history = request.conversation[: -1 if request.continue_last else None]
        # What may be called is left to the reply's grammar, so that the prompt stays as it was.
        listed = [tool for tool in request.functions if not tool.deferred] or request.functions
        text = self.turns.render(history, listed, now, self._variables(request))
        opened = (one for one in self._syntaxes[1:] if _start(one.format, text)[0] == "opened")
        syntax = next(opened, self._syntaxes[0])
        start, written = _start(syntax.format, text)
        added = ""
        if request.continue_last and ((last := request.conversation[-1]).content or last.reasoning):
            start, added = self._prefill(syntax.format, start, last)
        elif request.wants_reasoning is False and (thinking := syntax.format.thinking):
            # After a result some templates go on in the same turn, and their switch still holds.
            is_switched = self.turns.has_switch and history[-1].role == "tool"
            if start == "opened":
                start, added = "closed", thinking.close
            elif start == "undecided" and self._reasons and not is_switched:
                start, added = "closed", thinking.open + thinking.close
        tools = {tool.name: tool for tool in request.callable_tools}
        expected = ReplyShape(
            syntax,
            start,
            tools,
            request.parallel_tool_calls,
            request.output is not None,
            bool(listed) and not tools and request.output is None,
        )
        return Chat(text + added, history, written + len(unescape(added)), expected)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        variables = dict(request.template_options)
        if (wanted := request.wants_reasoning) is not None:
            variables |= switched(wanted)
        efforts = self._format.efforts
        effort = request.reasoning_effort or (efforts.get("on") if wanted else None)
        if effort := efforts.get("none") if wanted is False else effort:
            variables["reasoning_effort"] = efforts.get(effort, effort)
        return {name: self._markers.escape_all(value) for name, value in variables.items()}

    def _prefill(self, format_: Format, start: Start, message: Message) -> tuple[Start, str]:
        thinking, reasoning, content = format_.thinking, message.reasoning, message.content
        added = ""
        if start == "answer":
            return start, self._markers.escape(content, from_model=True)
        if thinking:
            if not reasoning and content.startswith(thinking.open.strip()):
                inside = content.removeprefix(thinking.open.strip())
                reasoning, closed, content = inside.lstrip("\n").partition(thinking.close.strip())
                reasoning, content = (reasoning.rstrip(), content.lstrip("\n")) if closed else (reasoning, "")
                stays_open = not closed
            else:
                stays_open = not content
            if reasoning or stays_open or start == "opened":
                added = ("" if start == "opened" else thinking.open) + self._markers.escape(reasoning)
                if stays_open:
                    return "reasoning" if reasoning else "opened", added
                added += thinking.close
        return "answer", added + format_.answer + self._markers.escape(content, from_model=True)


def _start(format_: Format, text: str) -> tuple[Start, int]:
    """And how many characters about reasoning the template has written into the reply."""
    end = text[-_LONGEST_OPENING:]
    if format_.answer and _ends_with(end, format_.answer):
        return "answer", 0
    if not (thinking := format_.thinking):
        return "closed", 0
    start: Start = "undecided"
    if _ends_with(end, thinking.close) and not format_.is_series:
        start, end = "closed", end.rstrip().removesuffix(thinking.close.strip())
    if _ends_with(end, thinking.open):
        end = end.rstrip().removesuffix(thinking.open.strip())
        start = "closed" if start == "closed" else "opened"
    return start, min(len(text), _LONGEST_OPENING) - len(end)


def _ends_with(text: str, marker: str) -> bool:
    """Typed text has a sentinel before each marker."""
    before = text.rstrip().removesuffix(marker.strip())
    return before != text.rstrip() and unescape(before[-1:]) == before[-1:]
