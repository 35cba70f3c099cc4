"""A conversation with calls, results and reasoning -> the messages that one template can write in full.

Templates leave out what they have no place for without a word, so each is tried out once.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any

from killcord.parsing.arguments import written
from killcord.parsing.formats import Format
from killcord.prompting.layout import Landmarks
from killcord.prompting.markers import Markers, as_unique
from killcord.prompting.roles import Roles
from killcord.values.chat_template import ChatTemplate
from killcord.values.errors import InvalidRequest
from killcord.values.messages import Message
from killcord.values.tools import Tool, ToolCall, call_id, parsed_arguments

Turn = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")
_ASIDE = "\udc01"  # like the markers' sentinel, it cannot be typed


class Turns:
    def __init__(self, template: ChatTemplate, format_: Format, markers: Markers) -> None:
        self._template = template
        self._format = format_
        self._markers = markers
        self._roles = Roles(template)
        openings = "|".join(re.escape(format_.before + head.partition("NAME")[0]) for head in format_.heads)
        self._aside_place = re.compile(f"({openings})?{_ASIDE}([0-9]+){_ASIDE}")

        def tried(*messages: Message, **variables: Any) -> str:
            turns = map(self._turn, [Message("user", "question_probe"), *messages])
            try:
                return template.render(list(turns), datetime.min, variables)
            except InvalidRequest:
                return ""

        calls = ToolCall("a" * 9, "first_probe", "{}"), ToolCall("b" * 9, "second_probe", "{}")
        calling = Message("assistant", "", tool_calls=calls[:1])
        result = Message("tool", "result_probe", tool_call_id=calls[0].id)
        known = bool(format_.signs)
        self._lists_tools = known and "first_probe" in tried(tools=[self._described(Tool("first_probe"))])
        self._writes_calls = known and "first_probe" in tried(calling, result)
        self._writes_results = known and "result_probe" in tried(calling, result)
        self._writes_several = "second_probe" in tried(replace(calling, tool_calls=calls), result)
        self._user_after_result = bool(tried(calling, result, Message("user", "!")))
        full = tried(replace(calling, content="prose_probe", reasoning="reasoning_probe"), result)
        self._writes_prose = "prose_probe" in full.partition("first_probe")[0]
        thought = tried(replace(calling, reasoning="reasoning_probe"), result).partition("question_probe")[2]
        # A template that writes an empty reasoning of its own has decided against the real one.
        thinking = format_.thinking
        self._inlines_reasoning = bool(thinking and thinking.close.strip() not in thought)
        self.has_switch = tried(enable_thinking=True, thinking=True) != tried(
            enable_thinking=False, thinking=False
        )

    def render(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Tool],
        now: datetime,
        variables: Mapping[str, Any],
    ) -> str:
        described = [self._described(tool) for tool in tools]
        if described and self._lists_tools:
            try:
                return self._render(conversation, "", now, {**variables, "tools": described})
            except InvalidRequest:
                pass  # Some templates trip over valid schemas. If the messages are at fault, it shows again.
        return self._render(conversation, self._instructions(described) if described else "", now, variables)

    def landmarks(self, message: Message) -> Landmarks:
        """What to look for in the prompt, besides the content."""
        calls = message.tool_calls[: 1 if self._writes_calls and not self._writes_several else None]
        format_ = self._format
        texts = [text for c in calls for text in (c.name, written(format_.arguments, parsed_arguments(c)))]
        if texts and format_.before:
            texts[0] = format_.before + format_.heads[0].partition("NAME")[0] + texts[0]
        return Landmarks(format_.thinking.open.strip() if format_.thinking else "", tuple(texts))

    def _render(
        self, conversation: Sequence[Message], instructions: str, now: datetime, variables: Mapping[str, Any]
    ) -> str:
        uses_tools = bool(instructions or "tools" in variables) or any(m.tool_calls for m in conversation)
        messages = [self._escaped(message) for message in conversation]
        if instructions:
            leading = next((at for at, message in enumerate(messages) if message.role != "system"), 0)
            messages.insert(leading, Message("system", instructions))
        messages = self._roles.fit(messages, results_have_a_place=uses_tools)
        if uses_tools and not self._writes_results:
            messages = _joined_to_results(messages, fold=True)
        elif uses_tools and not self._user_after_result:
            messages = _joined_to_results(messages, fold=False)
        if self._writes_calls and not self._writes_several:
            messages = list(_one_call_each(messages))
        asides: list[str] = []
        text = self._template.render([self._turn(self._fitted(m, asides)) for m in messages], now, variables)

        def restored(found: re.Match[str]) -> str:
            return asides[int(found[2])] + found[1] if found[1] else ""

        return self._aside_place.sub(restored, text) if asides else text

    def _escaped(self, message: Message) -> Message:
        """All but the arguments of calls, which are escaped once they are parsed."""
        escape = self._markers.escape
        return replace(
            message,
            content=escape(message.content, from_model=message.role == "assistant"),
            name=message.name and escape(message.name),
            tool_call_id=message.tool_call_id and self._id(message.tool_call_id),
            reasoning=escape(message.reasoning),
            tool_calls=tuple(replace(c, id=self._id(c.id), name=escape(c.name)) for c in message.tool_calls),
        )

    def _id(self, given: str) -> str:
        length = self._format.id_length
        if length and not (len(given) == length and given.isascii() and given.isalnum()):
            return call_id(given, length)
        return self._markers.escape(given)

    def _fitted(self, message: Message, asides: list[str]) -> Message:
        content, calls, thinking = message.content, message.tool_calls, self._format.thinking
        if message.reasoning and thinking and self._inlines_reasoning:
            content = thinking.open + message.reasoning + thinking.close + content
        if calls and not self._writes_calls:
            gap = "\n" if message.content and self._format.between == "\n" else ""
            content, calls = content + gap + self._written(calls), ()
        elif calls and content and not self._writes_prose:
            # The call's name carries a note through the template, by which the prose is put before it.
            calls = (replace(calls[0], name=f"{_ASIDE}{len(asides)}{_ASIDE}{calls[0].name}"), *calls[1:])
            asides.append(self._format.aside.replace("TEXT", content))
            content = ""
        return replace(message, content=content, tool_calls=calls)

    def _turn(self, message: Message) -> Turn:
        turn: Turn = {"role": message.role, "content": message.content}
        names = {"name": message.name, "tool_call_id": message.tool_call_id}
        turn |= {key: value for key, value in names.items() if value is not None}
        turn |= dict.fromkeys(_REASONING_KEYS if message.reasoning else (), message.reasoning)
        if message.tool_calls:
            turn["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": self._arguments(call)},
                }
                for call in message.tool_calls
            ]
        return turn

    def _arguments(self, call: ToolCall) -> Any:
        return self._markers.escape_all(parsed_arguments(call))

    def _written(self, calls: Sequence[ToolCall]) -> str:
        format_ = self._format
        each = (
            format_.heads[0].replace("]ID", f"]{call.id}").replace("NAME", call.name)
            + written(format_.arguments, self._arguments(call))
            + format_.tails[0]
            for call in calls
        )
        return format_.before + (format_.between or "").join(each) + format_.after

    def _described(self, tool: Tool) -> Turn:
        function = {
            "name": self._markers.escape(tool.name),
            "description": self._markers.escape(tool.description),
            "parameters": _with_unique_names(self._markers.escape_all(tool.parameters)),
        }
        return {"type": "function", "function": function}

    def _instructions(self, described: Sequence[Turn]) -> str:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in described)
        example = self._written(
            [ToolCall(call_id("", self._format.id_length), "tool_name", '{"key": "value"}')]
        )
        return (
            f"You can call these tools. Each has a JSON schema for its arguments.\n{listing}\n\n"
            f"To call one, write this and wait for its result:\n{example}\n"
            "If no tool is needed, just answer."
        )


def _with_unique_names(schema: Any) -> Any:
    """Some templates take a property called "description" or "type" for the keyword, and leave it out."""
    if isinstance(schema, list):
        return list(map(_with_unique_names, schema))
    if not isinstance(schema, dict):
        return schema

    def unique(name: Any) -> Any:
        return as_unique(name) if name in _SCHEMA_WORDS else name

    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            result[keyword] = {unique(name): _with_unique_names(part) for name, part in value.items()}
        elif keyword == "required" and isinstance(value, list):
            result[keyword] = list(map(unique, value))
        else:
            result[keyword] = _with_unique_names(value)
    return result


def _joined_to_results(messages: Sequence[Message], *, fold: bool) -> list[Message]:
    """Keep the turns alternating: what a user adds joins the results. To `fold` makes them a user's turn."""
    joined: list[Message] = []
    for _, neighbours in groupby(messages, lambda message: message.role in ("tool", "user")):
        run = list(neighbours)
        first = next((at for at, message in enumerate(run) if message.role == "tool"), len(run))
        joined += run[:first]
        turns: list[list[Message]] = []
        for message in run[first:]:
            if not turns or (message.role == "tool" and not fold):
                turns.append([])
            turns[-1].append(message)
        for turn in turns:
            if fold:
                joined.append(Message("user", "\n".join(map(_as_response, turn))))
            else:
                joined.append(replace(turn[0], content="\n\n".join(message.content for message in turn)))
    return joined


def _as_response(message: Message) -> str:
    return (
        f"<tool_response>\n{message.content}\n</tool_response>" if message.role == "tool" else message.content
    )


def _one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """A turn with several calls becomes a turn for each, followed by its result."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while at < len(messages) and messages[at].role == "tool":
            results.setdefault(messages[at].tool_call_id, []).append(messages[at])
            at += 1
        for index, call in enumerate(message.tool_calls):
            yield replace(Message("assistant", "") if index else message, tool_calls=(call,))
            yield from results.pop(call.id, ())
        for unmatched in results.values():
            yield from unmatched
