"""A conversation with calls, results and reasoning -> the messages that one template can write in full.

Templates leave out what they have no place for without a word, so each is tried out once.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import groupby, starmap
from typing import Any

from killcord.parsing.arguments import written
from killcord.parsing.families import GENERIC
from killcord.parsing.formats import FIELDS, ID, INDEX, NAME, TEXT, Format, Literals, Tags, filled
from killcord.parsing.scanning import GAP, Pattern
from killcord.parsing.schemas import Schema, flattened
from killcord.prompting.layout import Landmarks
from killcord.prompting.markers import Markers, as_unique
from killcord.prompting.rendering import (
    ANSWERED,
    CALLING,
    CALLS,
    PROSE,
    QUESTION,
    RESULT,
    THOUGHT,
    Renderer,
    Turn,
    switched,
)
from killcord.prompting.roles import Roles, alternating, as_response
from killcord.values.errors import InvalidRequest
from killcord.values.messages import Message
from killcord.values.tools import Tool, ToolCall, call_id, parsed_arguments

_SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")
_MOST_TRACES = 64
_AFTER_RESULTS = "\n\nUnless a step is left, tell me the outcome in plain words, with its details."
_AFTER_A_REPEAT = "\n\nNow answer my question in plain words, using this result."  # or small models loop
_ASIDE = "\udc01"  # like the markers' sentinel, it cannot be typed


class Turns:
    def __init__(self, renderer: Renderer, format_: Format, markers: Markers) -> None:
        self._renderer = renderer
        self._format = format_
        self._markers = markers
        self._roles = Roles(renderer.template)
        starts = [(one.before + one.head).partition(NAME)[0] for one in format_.spellings]
        openings = "|".join(
            Pattern(start).whole.pattern.replace(GAP, " ?" * start.startswith(" "), 1) for start in starts
        )
        self._aside_place = re.compile(f"({openings})?{_ASIDE}([0-9]+){_ASIDE}")
        self._call_start = re.split(f"[{''.join(FIELDS)}]", starts[0])[0] if format_.usual.before else ""

        tried, name, thinking = renderer.tried, CALLS[0].name, format_.thinking
        known = format_.name != GENERIC.name
        one_call = tried(CALLING, ANSWERED).partition(QUESTION)[2]
        self._lists_tools = known and name in tried(tools=[self._described(Tool(name))])
        self._writes_calls = known and name in one_call and format_.usual.after.strip() in one_call
        self._writes_results = known and RESULT in one_call
        self._writes_several = CALLS[1].name in tried(replace(CALLING, tool_calls=CALLS), ANSWERED)
        self._user_after_result = bool(tried(CALLING, ANSWERED, Message("user", "!")))
        full = tried(replace(CALLING, content=PROSE, reasoning=THOUGHT), ANSWERED)
        self._writes_prose = name in full.partition(PROSE)[2]
        thought = tried(replace(CALLING, reasoning=THOUGHT), ANSWERED, **switched(True)).partition(QUESTION)[
            2
        ]
        # A template that writes an empty reasoning of its own has decided against the real one.
        self._inlines_reasoning = bool(thinking and thinking.close.strip() not in thought)
        self.has_switch = tried(**switched(True)) != tried(**switched(False))

    def render(
        self,
        conversation: Sequence[Message],
        tools: Sequence[Tool],
        now: datetime,
        variables: Mapping[str, Any],
    ) -> str:
        # Some templates trip over valid schemas. If the messages are at fault, it shows again.
        for shape in (dict, flattened) if tools and self._lists_tools else ():
            described = [self._described(tool, shape) for tool in tools]
            with suppress(InvalidRequest):
                return self._render(conversation, "", now, {**variables, "tools": described})
        return self._render(conversation, self._instructions(tools) if tools else "", now, variables)

    def landmarks(self, message: Message) -> Landmarks:
        """What to look for in the prompt, besides the content."""
        calls = message.tool_calls[: 1 if self._writes_calls and not self._writes_several else None]
        format_ = self._format
        texts = [text for c in calls for text in (c.name, *_traces(format_.arguments, parsed_arguments(c)))]
        if texts:
            texts[0] = self._call_start + texts[0]
        return Landmarks(format_.thinking.open.strip() if format_.thinking else "", tuple(texts))

    def _render(
        self, conversation: Sequence[Message], instructions: str, now: datetime, variables: Mapping[str, Any]
    ) -> str:
        uses_tools = bool(instructions or "tools" in variables) or any(m.tool_calls for m in conversation)
        messages = [self._escaped(message) for message in conversation]
        if instructions:
            leading = next((at for at, message in enumerate(messages) if message.role != "system"), 0)
            messages.insert(leading, Message("system", instructions))
        messages = self._roles.fit(messages)
        try:
            return self._render_fitted(messages, uses_tools, now, variables)
        except InvalidRequest:
            if (regular := alternating(messages)) == messages:
                raise
        return self._render_fitted(regular, uses_tools, now, variables)

    def _render_fitted(
        self, messages: Sequence[Message], uses_tools: bool, now: datetime, variables: Mapping[str, Any]
    ) -> str:
        if uses_tools and not self._writes_results:
            messages = _joined_to_results(messages, fold=True)
        elif uses_tools and not self._user_after_result:
            messages = _joined_to_results(messages, fold=False)
        if self._writes_calls and not self._writes_several:
            messages = list(_one_call_each(messages))
        asides: list[str] = []
        fitted = [self._fitted(message, asides) for message in messages]
        text = self._renderer.render(fitted, now, variables, self._markers.escape_all)

        def restored(found: re.Match[str]) -> str:
            aside = "" if found[1] is None else asides[int(found[2])]
            if found[1] is not None:
                asides[int(found[2])] = ""  # A head may name the tool twice.
            return aside + (found[1] or "")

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
            aside = content + self._format.aside.partition(TEXT)[2] * bool(message.content)
            content, calls = aside + self._written(calls), ()
        elif calls and content and not self._writes_prose:
            # The call's name carries a note through the template, by which the prose is put before it.
            calls = (replace(calls[0], name=f"{_ASIDE}{len(asides)}{_ASIDE}{calls[0].name}"), *calls[1:])
            asides.append(filled(self._format.aside, {TEXT: content}))
            content = ""
        return replace(message, content=content, tool_calls=calls)

    def _written(self, calls: Sequence[ToolCall]) -> str:
        usual, syntax = self._format.usual, self._format.arguments

        def one(index: int, call: ToolCall) -> str:
            fields = {NAME: call.name, ID: call.id, INDEX: str(index)}
            arguments = written(syntax, self._markers.escape_all(parsed_arguments(call)))
            return filled(usual.head, fields) + arguments + filled(usual.tails[0], fields)

        return usual.before + (usual.between or "").join(starmap(one, enumerate(calls))) + usual.after

    def _described(self, tool: Tool, shape: Callable[[Schema], Schema] = dict) -> Turn:
        function = {
            "name": self._markers.escape(tool.name),
            "description": self._markers.escape(tool.description),
            "parameters": _with_unique_names(self._markers.escape_all(shape(tool.shown_parameters))),
        }
        return {"type": "function", "function": function}

    def _instructions(self, tools: Sequence[Tool]) -> str:
        """Chosen by measurement, as is `_AFTER_RESULTS`: see docs/tools.md."""
        listing = ", ".join(self._markers.escape(tool.definition) for tool in tools)
        example = self._written(
            [ToolCall(call_id("", self._format.id_length), "tool_name", '{"key": "value"}')]
        )
        return (
            f"You are a helpful assistant with these tools:\n<tools>[{listing}]</tools>\n\n"
            f"To call tools, reply in this format:\n{example}\n\n"
            "Example without a tool:\nUser: Who wrote Hamlet?\nAssistant: Shakespeare wrote Hamlet."
        )


def _traces(syntax: Literals | Tags, arguments: Mapping[str, Any]) -> list[str]:
    """Where templates differ too much in how they write values, only their strings are looked for."""
    if not (syntax.python or (isinstance(syntax, Tags) and syntax.item)):
        return [written(syntax, arguments)]
    return [value for value in arguments.values() if isinstance(value, str)][:_MOST_TRACES]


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
    last_round: object = None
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
                text = "\n".join(as_response(m) if m.role == "tool" else m.content for m in turn)
                calls = joined[-1].tool_calls if joined else ()
                this_round = text, [(call.name, call.arguments) for call in calls]
                line = _AFTER_A_REPEAT if this_round == last_round else _AFTER_RESULTS
                joined.append(Message("user", text + line * (turn[-1].role == "tool")))
                last_round = this_round
            else:
                joined.append(replace(turn[0], content="\n\n".join(message.content for message in turn)))
    return joined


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
