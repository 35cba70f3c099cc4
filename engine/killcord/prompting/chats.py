"""A chat request -> the text of its prompt, and what to expect of the reply."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from killcord.parsing.formats import Format
from killcord.parsing.parser import ReplyShape, Start, Syntax
from killcord.prompting.markers import Markers, unescape
from killcord.prompting.turns import Turns
from killcord.values.chat_template import ChatTemplate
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
    def __init__(self, template: ChatTemplate, source: str, format_: Format, markers: Markers) -> None:
        self.turns = Turns(template, format_, markers)
        self._format = format_
        self._syntax = Syntax(format_)
        self._markers = markers
        # Some templates of models that do not reason still know the closing marker, to strip it.
        self._reasons = bool(format_.thinking and format_.thinking.open.strip() in source)

    def write(self, request: ChatRequest, now: datetime) -> Chat:
        history = request.conversation[: -1 if request.continue_last else None]
        tools = () if request.tool_choice == "none" else request.functions
        text = self.turns.render(history, tools, now, self._variables(request))
        start, written = self._start(text)
        added = ""
        if request.continue_last and ((last := request.conversation[-1]).content or last.reasoning):
            start, added = self._prefill(start, last)
        elif request.wants_reasoning is False and (thinking := self._format.thinking):
            # After a result some templates go on in the same turn, and their switch still holds.
            switched = self.turns.has_switch and history[-1].role == "tool"
            if start == "opened":
                start, added = "closed", thinking.close
            elif start == "undecided" and self._reasons and not switched:
                start, added = "closed", thinking.open + thinking.close
        expected = ReplyShape(
            self._syntax,
            start,
            {tool.name: tool for tool in tools},
            request.parallel_tool_calls,
            request.output is not None,
        )
        return Chat(text + added, history, written + len(unescape(added)), expected)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        variables = dict(request.template_options)
        if (wanted := request.wants_reasoning) is not None:
            variables |= {"enable_thinking": wanted, "thinking": wanted}
        efforts = self._format.efforts
        if effort := efforts.get("none") if wanted is False else request.reasoning_effort:
            variables["reasoning_effort"] = efforts.get(effort, effort)
        return {name: self._markers.escape_all(value) for name, value in variables.items()}

    def _start(self, text: str) -> tuple[Start, int]:
        """And how many characters about reasoning the template has written into the reply."""
        if not (thinking := self._format.thinking):
            return "closed", 0
        end = text[-_LONGEST_OPENING:]
        start: Start = "undecided"
        # Where a reply is a series of messages, every prompt ends as reasoning does.
        if _ends_with(end, thinking.close) and not self._format.answer:
            start, end = "closed", end.rstrip().removesuffix(thinking.close.strip())
        if _ends_with(end, thinking.open):
            end = end.rstrip().removesuffix(thinking.open.strip())
            start = "closed" if start == "closed" else "opened"
        return start, min(len(text), _LONGEST_OPENING) - len(end)

    def _prefill(self, start: Start, message: Message) -> tuple[Start, str]:
        thinking, reasoning, content = self._format.thinking, message.reasoning, message.content
        added = ""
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
        return "answer", added + self._format.answer + self._markers.escape(content, from_model=True)


def _ends_with(text: str, marker: str) -> bool:
    """Typed text has a sentinel before each marker."""
    before = text.rstrip().removesuffix(marker.strip())
    return before != text.rstrip() and unescape(before[-1:]) == before[-1:]
