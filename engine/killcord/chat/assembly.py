"""The tokens of one choice -> its events."""

import codecs
from collections import deque

from killcord.backend.protocol import Tokenizer
from killcord.chat.prepared import Prepared
from killcord.chat.stops import CycleWatch, StopStrings
from killcord.events import Event, FinishCause, Finished, Logprob, Text, Usage
from killcord.requests import Request
from killcord.sampling.sampler import Sample
from killcord.scheduling.sequence import Sequence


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
        self.events: list[Event] = []
        self.tokens: list[int] = []
        self.finished: Finished | None = None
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

    def feed(self, sample: Sample, last: FinishCause | None) -> None:
        """`last` is set when the worker will sample no more. The text itself may end the choice sooner."""
        self.tokens.append(sample.token)
        piece = b"" if last == "end_of_turn" else self._tokenizer.piece(sample.token)
        if sample.logprob is not None and last != "end_of_turn":
            others = tuple(
                Logprob(token, self._tokenizer.piece(token), p) for token, p in sample.alternatives
            )
            self._unsent.append((self._decoded, Logprob(sample.token, piece, sample.logprob, others)))
        if last is None and self._cycles is not None and self._cycles.feed(sample.token):
            last = "repetition"

        text = self._utf8.decode(piece, final=last is not None)
        self._decoded += len(text)
        text = self._stops.feed(text)
        if self._stops.matched is not None:
            self._send(text)
            self._finish("stop_string")
        elif last is not None:
            self._send(text + self._stops.flush(), all_logprobs=True)
            self._finish(last)
        else:
            self._send(text)

    def _send(self, text: str, *, all_logprobs: bool = False) -> None:
        self._sent += len(text)
        logprobs = []
        while self._unsent and (all_logprobs or self._unsent[0][0] < self._sent):
            logprobs.append(self._unsent.popleft()[1])
        if text or logprobs:
            self.events.append(Text(self._choice, text, tuple(logprobs)))

    def _finish(self, cause: FinishCause) -> None:
        sequence = self._sequence
        assert sequence.report
        usage = Usage(sequence.prompt_length, len(self.tokens), sequence.cached)
        self.finished = Finished(
            self._choice, cause, tuple(self.tokens), usage, sequence.report, self._stops.matched
        )
        self.events.append(self.finished)
