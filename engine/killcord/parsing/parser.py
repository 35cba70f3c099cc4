"""A reply's text -> reasoning, answer and calls, as it arrives. One parser serves every format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from killcord.parsing.arguments import ArgumentReader, ArgumentSyntax
from killcord.parsing.formats import Format
from killcord.parsing.scanning import SPACE, Found, Malformed, Pattern, Patterns, Reading, Scanner
from killcord.values.events import Event, Reasoning, Text, ToolArguments, ToolCallFinished, ToolCallStarted
from killcord.values.tools import Tool, ToolCall, call_id

# Where the prompt leaves off: before any reasoning, just inside it, further in, past it, or in the answer.
Start = Literal["undecided", "opened", "reasoning", "closed", "answer"]

_NEWLINES = re.compile(r"\n*")


class Syntax:
    """A format, compiled."""

    def __init__(self, format_: Format) -> None:
        self.format = format_
        self.arguments = ArgumentSyntax(format_.arguments)
        thinking, between = format_.thinking, format_.between
        self.open = Patterns.of(*([thinking.open] if thinking else []))
        self.close = Patterns.of(*([thinking.close] if thinking else []))
        self.empty_call = Patterns.of(*filter(None, [format_.without_arguments]))
        heads = Patterns.of(*(format_.before + head for head in format_.heads))
        self.first_call = Patterns(heads.each + self.empty_call.each)
        self.next_call = Patterns.of(*(between + head for head in format_.heads if between is not None))
        self.tail = Patterns.of(*format_.tails)
        self.after = Patterns.of(format_.after)
        self.answer = Patterns.of(format_.answer)
        # Where even the answer has a header, a reply is a series of messages, which may come in any order.
        headers = Patterns.of(*filter(None, [format_.answer, *format_.aside.split("TEXT")]))
        anywhere = headers.each + (self.open.each if format_.answer else ())
        calls = {False: (), True: self.first_call.each}
        self.in_reasoning = {may: Patterns(self.close.each + calls[may]) for may in calls}
        self.in_answer = {may: Patterns(anywhere + calls[may]) for may in calls}
        self.in_unclosed_answer = Patterns(self.close.each + self.in_answer[True].each)


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What a reply to one prompt may consist of."""

    syntax: Syntax
    start: Start = "answer"
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel: bool = True
    fixed_answer: bool = False  # a grammar shapes the answer, and nothing inside it is a marker

    @property
    def may_reason(self) -> bool:
        return self.start not in ("closed", "answer") or bool(self.syntax.format.answer)

    @property
    def is_plain(self) -> bool:
        return not (self.tools or self.may_reason)


class Parser:
    def __init__(self, expected: ReplyShape, choice: int, unique: str) -> None:
        self.reasoning = expected.start in ("opened", "reasoning")
        self.finished_calls = 0
        self.overran = False  # it began a call that it may not make, so the turn is over
        self._expected = expected
        self._syntax = expected.syntax
        self._choice = choice
        self._unique = unique
        self._scanner = Scanner()
        self._events: list[tuple[Event, int]] = []
        self._delta: list[str] = []
        self._delta_kind: type[Text | Reasoning | ToolArguments] = Text
        self._delta_end = 0
        self._index = -1
        self._arguments: list[str] = []
        self._cut = False
        self._steps = self._reply()

    @property
    def in_marker(self) -> bool:
        return len(self._scanner.held.strip()) > 1

    @property
    def holds_back(self) -> bool:
        return bool(self._scanner.held.strip())

    def feed(self, text: str) -> list[tuple[Event, int]]:
        """Events, each with the offset in the reply at which its text ends."""
        self._scanner.add(text)
        next(self._steps, None)
        self._flush()
        events, self._events = self._events, []
        return events

    def end(self, *, cut: bool) -> list[tuple[Event, int]]:
        """`cut` unless the model itself ended the turn."""
        self._scanner.ended, self._cut = True, cut
        if cut:  # Half a marker is no text. Where no call can begin, a lone "<" is likelier to be.
            self._scanner.drops_from = 1 if self._expected.tools else 2
        return self.feed("")

    def _reply(self) -> Reading[None]:
        scanner, syntax, expected = self._scanner, self._syntax, self._expected
        in_answer = syntax.in_answer[bool(expected.tools)]
        if expected.start == "undecided":
            self.reasoning = bool((yield from scanner.first(syntax.open)))
        if self.reasoning and expected.start != "reasoning":
            yield from scanner.run(_NEWLINES)
        while not self.overran:
            if self.reasoning:
                found = yield from scanner.until(syntax.in_reasoning[bool(expected.tools)], self._think)
            elif expected.fixed_answer and self._index < 0:
                found = yield from self._call_or_fixed_answer()
            else:
                found = yield from scanner.until(in_answer, self._say)
            if not found:
                return
            if found[0] not in syntax.first_call.each:
                self.reasoning = found[0] in syntax.open.each
                if self.reasoning or found[0] in syntax.close.each:
                    yield from scanner.run(_NEWLINES)
            elif syntax.format.call_triggers or found[1]["NAME"] in expected.tools:
                in_answer = syntax.in_unclosed_answer if self.reasoning else in_answer
                self.reasoning = False
                yield from self._calls(found)
            else:
                (self._think if self.reasoning else self._say)(found[1][0])

    def _call_or_fixed_answer(self) -> Reading[Found | None]:
        if self._expected.tools and (found := (yield from self._scanner.first(self._syntax.first_call))):
            return found
        yield from self._scanner.first(self._syntax.answer)
        return (yield from self._rest_as_text())

    def _rest_as_text(self) -> Reading[Found | None]:
        return self._scanner.until(Patterns(()), self._say)

    def _calls(self, head: Found | None) -> Reading[None]:
        scanner = self._scanner
        while head:
            if self.finished_calls and not self._expected.parallel:
                self.overran = True
                return
            record = scanner.record = [head[1][0]]
            try:
                yield from self._call(head[0], head[1]["NAME"])
            except Malformed:
                # Mending it could run a tool on half of its arguments. The caller gets to see what it was.
                if not (scanner.ended and self._cut):
                    self._say("".join(record))
                    # No call may follow: a client takes all but the last one of a stream for whole.
                    scanner.record = None
                    yield from self._rest_as_text()
                else:
                    scanner.take(len(scanner.held))
                return
            finally:
                scanner.record = None
            head = yield from scanner.first(self._syntax.next_call)
        yield from scanner.first(self._syntax.after)
        yield from scanner.run(SPACE)

    def _call(self, head: Pattern, name: str) -> Reading[None]:
        scanner, syntax = self._scanner, self._syntax
        self._flush()
        self._index += 1
        self._arguments = []
        id_ = call_id(f"{self._unique}/{self._index}", syntax.format.id_length)
        self._add(ToolCallStarted(self._choice, self._index, id_, name))
        rest = "{}"
        if head not in syntax.empty_call.each:
            reader = ArgumentReader(syntax.arguments, scanner, self._argue)
            rest = yield from reader.read(self._expected.tools.get(name))
            if not (yield from scanner.first(syntax.tail)):
                yield from scanner.run(SPACE)
                if (yield from scanner.peek()):
                    raise Malformed
            if scanner.ended and self._cut:
                raise Malformed
        self._argue(rest)
        self._add(ToolCallFinished(self._choice, self._index, ToolCall(id_, name, "".join(self._arguments))))
        self.finished_calls += 1

    def _say(self, text: str) -> None:
        self._extend(Text, text)

    def _think(self, text: str) -> None:
        self._extend(Reasoning, text)

    def _argue(self, text: str) -> None:
        self._arguments.append(text)
        self._extend(ToolArguments, text)

    def _extend(self, kind: type[Text | Reasoning | ToolArguments], text: str) -> None:
        end = self._scanner.position
        if kind is not self._delta_kind or (kind is Text and end - len(text) != self._delta_end):
            self._flush()
        self._delta_kind, self._delta_end = kind, end
        self._delta.append(text)

    def _add(self, event: Event) -> None:
        self._flush()
        self._events.append((event, self._scanner.position))

    def _flush(self) -> None:
        text, kind = "".join(self._delta), self._delta_kind
        self._delta.clear()
        if text and issubclass(kind, ToolArguments):
            self._events.append((kind(self._choice, self._index, text), self._delta_end))
        elif text and not issubclass(kind, ToolArguments):
            self._events.append((kind(self._choice, text), self._delta_end))
