"""The tokens of one choice -> its events."""

import codecs
from collections import deque
from typing import NamedTuple

from killcord.backend.protocol import Tokenizer
from killcord.decoding.sampler import Sample
from killcord.decoding.stops import CycleWatch, StopStrings
from killcord.parsing.parser import Parser
from killcord.prompting.prompts import Prepared
from killcord.values.events import (
    Event,
    FinishCause,
    Finished,
    Logprob,
    Text,
    ToolCallFinished,
    ToolCallStarted,
    Usage,
)
from killcord.values.requests import Request
from killcord.values.sequence import Sequence


class BegunCall(NamedTuple):
    """Its text so far."""

    before_token: bytes
    with_token: bytes


class Assembler:
    def __init__(
        self,
        request: Request,
        prepared: Prepared,
        unique: str,
        choice: int,
        tokenizer: Tokenizer,
        sequence: Sequence,
    ) -> None:
        """`unique` is a string that no other choice has, from which the ids of calls are made."""
        self.tokens: list[int] = []
        self.cause: FinishCause | None = None  # once it is finished
        self._events: list[Event] = []
        self._has_spoken = False
        self._choice = choice
        self._tokenizer = tokenizer
        self._sequence = sequence
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(request.stop_strings)
        self._cycles = CycleWatch() if request.max_tokens is None else None
        # A logprob goes out with the first character of its token, so each waits with that offset.
        self._unsent: deque[tuple[int, Logprob]] = deque()
        self._decoded = 0
        self._sent = 0
        self._spellings = prepared.spellings
        self._parser = prepared.expected and Parser(prepared.expected, choice, unique)
        # With a parser they first wait, with their token's span, to see whether it is part of the answer.
        self._unplaced: deque[tuple[int, int, Logprob]] = deque()
        self._answered = 0
        self._reasoning_tokens = 0
        self._in_call = False

    @property
    def is_reasoning(self) -> bool:
        return bool(self._parser and self._parser.reasoning)

    @property
    def is_halfway(self) -> bool:
        """Through a character or a marker."""
        return bool(self._utf8.getstate()[0] or (self._parser and self._parser.in_marker))

    @property
    def finished_calls(self) -> int:
        return self._parser.finished_calls if self._parser else 0

    def call_begun_by(self, token: int) -> BegunCall | None:
        """If feeding it would commit the reply to a call."""
        if not self._parser or (text := self._parser.call_begun_by(self._text_of(token))) is None:
            return None
        data = text.encode(errors="surrogateescape")
        return BegunCall(data[: max(0, len(data) - len(self._piece(token)))], data)

    def is_led_to_a_call_by(self, token: int) -> bool:
        return bool(self._parser and self._parser.is_led_to_a_call_by(self._text_of(token)))

    def _piece(self, token: int) -> bytes:
        return self._spellings.get(token) or self._tokenizer.piece(token)

    def _text_of(self, token: int) -> str:
        return (self._utf8.getstate()[0] + self._piece(token)).decode(errors="surrogateescape")

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def feed(self, sample: Sample, last: FinishCause | None) -> None:
        """`last` is set when no more will be sampled. The text itself may end the choice sooner."""
        self.tokens.append(sample.token)
        token = sample.token
        is_end = last in ("end_of_turn", "grammar_limit")
        piece = b"" if is_end else self._piece(token)
        if last is None and self._cycles is not None and self._cycles.feed(token):
            last = "repetition"
        text = self._utf8.decode(piece)
        # Half a character after the start of a marker is more of that marker.
        if last is not None and not (self._parser and self._parser.holds_back):
            text += self._utf8.decode(b"", final=True)
        start = self._decoded
        self._decoded += len(text)
        if sample.logprob is not None and not is_end:
            others = tuple(
                Logprob(other, self._tokenizer.piece(other), p) for other, p in sample.alternatives
            )
            logprob = Logprob(token, piece, sample.logprob, others)
            if self._parser:
                self._unplaced.append((start, max(self._decoded, start + 1), logprob))
            else:
                self._unsent.append((start, logprob))

        if self._parser:
            text, last = "", self._parse(self._parser, text, last)
        else:
            text = self._stops.feed(text)
        if self._stops.matched is not None:
            self._send(text)
            self._finish("stop_string")
        elif last is not None:
            self._send(text + self._stops.flush(), all_logprobs=True)
            self._finish(last)
        else:
            self._send(text)

    def _parse(self, parser: Parser, text: str, last: FinishCause | None) -> FinishCause | None:
        was_reasoning = parser.reasoning
        events = parser.feed(text)
        if parser.reasoning and not was_reasoning and not self._has_spoken:
            self._reasoning_tokens = len(self.tokens)  # the opening marker may have taken several
        elif (was_reasoning or parser.reasoning) and last != "end_of_turn":
            self._reasoning_tokens += 1
        if last is not None:
            events += parser.end(cut=last != "end_of_turn")
        self._has_spoken |= bool(events)
        for event, end in events:
            if isinstance(event, Text):
                self._answer(event.text, end)
                if self._stops.matched is not None:
                    break
            else:
                self._send(self._stops.flush())
                self._events.append(event)
                if isinstance(event, ToolCallStarted | ToolCallFinished):
                    self._in_call = isinstance(event, ToolCallStarted)
        last = "end_of_turn" if parser.overran else last
        return "tool_calls" if last == "end_of_turn" and parser.finished_calls else last

    def _answer(self, text: str, end: int) -> None:
        start = end - len(text)
        while self._unplaced and self._unplaced[0][0] < end:
            token_start, token_end, logprob = self._unplaced.popleft()
            if token_end > start:
                self._unsent.append((self._answered + max(0, token_start - start), logprob))
        self._answered += len(text)
        self._send(self._stops.feed(text))

    def _send(self, text: str, *, all_logprobs: bool = False) -> None:
        self._sent += len(text)
        logprobs = []
        while self._unsent and (all_logprobs or self._unsent[0][0] < self._sent):
            logprobs.append(self._unsent.popleft()[1])
        if text or logprobs:
            self._events.append(Text(self._choice, text, tuple(logprobs)))

    def _finish(self, cause: FinishCause) -> None:
        sequence = self._sequence
        assert sequence.report
        predicted = sequence.predicted(self.tokens[sequence.generated :])
        usage = Usage(
            sequence.prompt_length, len(self.tokens), sequence.cached, self._reasoning_tokens, *predicted
        )
        stop = self._stops.matched
        if self._in_call and cause in ("end_of_turn", "tool_calls", "stop_string"):
            cause, stop = "malformed_call", None
        self.cause = cause
        self._events.append(Finished(self._choice, cause, tuple(self.tokens), usage, sequence.report, stop))
