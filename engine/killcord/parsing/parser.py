"""A reply's text -> reasoning, answer and calls, as it arrives. One parser serves every format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from killcord.parsing.arguments import ArgumentReader
from killcord.parsing.scanning import SPACE, Found, Malformed, Patterns, Reading, Scanner
from killcord.parsing.syntax import NOTHING, CallHead, Syntax
from killcord.values.events import Event, Reasoning, Text, ToolArguments, ToolCallFinished, ToolCallStarted
from killcord.values.tools import Tool, ToolCall, call_id

# Where the prompt leaves off: before any reasoning, just inside it, further in, past it, or in the answer.
Start = Literal["undecided", "opened", "reasoning", "closed", "answer"]

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """What a reply to one prompt may consist of."""

    syntax: Syntax
    start: Start = "answer"
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that may be called
    parallel: bool = True
    fixed_answer: bool = False  # a grammar shapes the answer, and nothing inside it is a marker
    bars_calls: bool = False  # the model sees tools, but may call none

    @property
    def may_reason(self) -> bool:
        return self.syntax.format.thinking is not None

    @property
    def is_plain(self) -> bool:
        return not (self.tools or self.bars_calls or self.may_reason or self.syntax.format.answer)


class Parser:
    def __init__(self, expected: ReplyShape, choice: int, unique: str) -> None:
        self.reasoning = expected.start in ("opened", "reasoning")
        self.finished_calls = 0
        self.overran = False  # it began a call that it may not make, so the turn is over
        self._expected = expected
        self._syntax = expected.syntax
        self._marks = self._syntax.marks[bool(expected.tools) or expected.bars_calls]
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
        self._has_answered = expected.start == "answer"
        self._here = NOTHING  # what counts only where the scanner stands
        self._reads_heads = True
        self._steps = self._reply()
        next(self._steps)

    @property
    def in_marker(self) -> bool:
        return len(self._scanner.held.strip()) > 1

    @property
    def holds_back(self) -> bool:
        return bool(self._scanner.held.strip())

    def call_begun_by(self, more: str) -> str | None:
        """If this text would commit the reply to a call, the call so far. Nothing is fed."""
        text = self._scanner.held + more
        for head, is_here in self._heads():
            trigger = None if self.reasoning else head.trigger
            regex = (trigger or head.pattern).whole
            for found in filter(None, [regex.match(text)] if is_here else regex.finditer(text)):
                if trigger or found.groupdict().get("name") in self._expected.tools:
                    return text[found.start() :].lstrip()
        return None

    def is_led_to_a_call_by(self, more: str) -> bool:
        """At a point where other text could still take its place, with no half of a marker left over."""
        text = self._scanner.held + more
        if self.reasoning or not text.strip():
            return False
        if self.call_begun_by(more) is not None:
            return not (self._has_answered and self.holds_back)
        if self._has_answered or self._syntax.headers.begun.fullmatch(text):
            return False
        return any(
            h.trigger and not h.is_a_token and h.trigger.begun.fullmatch(text) for h, _ in self._heads()
        )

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

    def _heads(self) -> list[tuple[CallHead, bool]]:
        """Those that could come next, and whether only right here."""
        if not self._reads_heads:
            return []
        heads, marks = self._syntax.heads, self._marks
        anywhere = marks.heads_in_reasoning if self.reasoning else marks.heads_in_answer
        return [*((heads[one], True) for one in self._here.each if one in heads), *anywhere]

    def _reply(self) -> Reading[None]:
        scanner, syntax, expected = self._scanner, self._syntax, self._expected
        here = self._marks.at_message if expected.start in ("undecided", "closed") else NOTHING
        if expected.fixed_answer and expected.start == "undecided":
            self.reasoning = bool((yield from scanner.first(syntax.open)))
        follows_a_marker = self.reasoning or (expected.start == "closed" and not expected.fixed_answer)
        if follows_a_marker and expected.may_reason and expected.start != "reasoning":
            yield from scanner.run(_NEWLINES)
        while not self.overran and (found := (yield from self._next_mark(here))):
            mark, here = found[0], NOTHING
            if head := syntax.heads.get(mark):
                yield from self._calls_or_text(head, found[1])
            elif (yield from self._is_quoted(found[1][0])):
                self._say(found[1][0])
            elif mark in syntax.open.each:
                self.reasoning = True
                yield from scanner.run(_NEWLINES)
            elif mark in syntax.headers.each or mark in syntax.close.each:
                follows_reasoning = mark in syntax.close.each and (self.reasoning or not self._has_answered)
                self.reasoning = False
                here = NOTHING if mark in syntax.answer.each else self._marks.at_message
                if follows_reasoning or (mark in syntax.headers.each and mark.spelling.endswith("\n")):
                    yield from scanner.run(_NEWLINES)

    def _is_quoted(self, tag: str) -> Reading[bool]:
        """Within an answer, a plain tag is a marker only at the end of a line."""
        if self.reasoning or not self._has_answered or tag.strip() not in self._syntax.plain_tags:
            return False
        return (yield from self._scanner.peek()) not in ("", "\n")

    def _next_mark(self, here: Patterns) -> Reading[Found | None]:
        """Passes on the text before it."""
        scanner, marks, is_fixed = self._scanner, self._marks, self._expected.fixed_answer
        if self.reasoning:
            ends = marks.before_output if is_fixed else marks.in_reasoning
            return (yield from scanner.until(ends, self._think))
        if is_fixed and self._index < 0:
            if found := (yield from scanner.first(marks.first_call)):
                return found
            if self._expected.start != "answer":
                yield from scanner.first(self._syntax.answer)
            return (yield from scanner.until(NOTHING, self._say))
        self._here = here
        found = yield from scanner.first(here)
        self._here = NOTHING
        return found or (yield from scanner.until(marks.in_answer, self._say))

    def _calls_or_text(self, head: CallHead | None, found: re.Match[str]) -> Reading[None]:
        scanner, expected = self._scanner, self._expected
        while head:
            name = found.groupdict().get("name")
            if name not in expected.tools and (self.reasoning or not head.trigger):
                (self._think if self.reasoning else self._say)(found[0])
                return
            self.reasoning = False
            if expected.bars_calls or (self.finished_calls and not expected.parallel):
                self.overran = True
                return
            record = scanner.record = [found[0]]
            self._reads_heads = False
            try:
                yield from self._call(head, name)
            except Malformed:
                scanner.record = None
                yield from self._give_up("".join(record))
                return
            scanner.record, self._reads_heads, self._here = None, True, head.following
            following = yield from scanner.first(head.following)
            self._here = NOTHING
            head = self._syntax.heads.get(following[0]) if following else None
            found = following[1] if following else found
        yield from scanner.run(SPACE)

    def _give_up(self, call: str) -> Reading[None]:
        """Mending a call could run a tool on half of its arguments. The caller gets to see what it was."""
        scanner, strays = self._scanner, self._marks.strays
        if scanner.ended and self._cut:
            scanner.take(len(scanner.held))
            return
        self._say(re.sub("|".join(stray.whole.pattern for stray in strays.each), "", call))
        # No call may follow: a client takes all but the last one of a stream for whole.
        while (yield from scanner.until(strays, self._say)):
            pass

    def _call(self, head: CallHead, name: str | None) -> Reading[None]:
        """Without a name yet, the arguments wait for the one in the tail."""
        scanner, early = self._scanner, list[str]()
        self._flush()
        self._arguments = []
        if name:
            self._start_call(name)
        rest = "{}"
        if head.has_arguments:
            reader = ArgumentReader(self._syntax.arguments, scanner, self._argue if name else early.append)
            rest = yield from reader.read(self._expected.tools.get(name or ""))
            tail = yield from scanner.first(head.tails)
            if not tail:
                yield from scanner.run(SPACE)
                if (yield from scanner.peek()):
                    raise Malformed
            if scanner.ended and self._cut:
                raise Malformed
            if not name and tail and (name := tail[1].groupdict().get("name")):
                self._start_call(name)
        if not name:
            raise Malformed
        self._argue("".join(early) + rest)
        call = ToolCall(self._id(), name, "".join(self._arguments))
        self._add(ToolCallFinished(self._choice, self._index, call))
        self.finished_calls += 1

    def _start_call(self, name: str) -> None:
        self._index += 1
        self._add(ToolCallStarted(self._choice, self._index, self._id(), name))

    def _id(self) -> str:
        return call_id(f"{self._unique}/{self._index}", self._syntax.format.id_length)

    def _say(self, text: str) -> None:
        self._has_answered |= bool(text.strip())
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
