"""Ends reasoning that has used up its tokens."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from killcord.parsing.parser import Expected, Parser


@dataclass(frozen=True, slots=True)
class ReasoningLimit:
    budget: int
    closing: tuple[int, ...]
    expected: Expected
    piece: Callable[[int], bytes]

    def watch(self) -> "ReasoningWatch":
        return ReasoningWatch(self)


class ReasoningWatch:
    """For one choice, on any one thread."""

    def __init__(self, limit: ReasoningLimit) -> None:
        self._limit = limit
        self._parser = Parser(limit.expected, 0, "")
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._spent = 0
        self._closing = False

    def feed(self, token: int) -> Sequence[int]:
        """Give it every generated token, forced ones too. It returns the tokens that must come next."""
        parser = self._parser
        parser.feed(self._utf8.decode(self._limit.piece(token)))
        self._spent += parser.reasoning
        self._closing &= parser.reasoning
        if not parser.reasoning or self._closing or self._spent < self._limit.budget:
            return ()
        # Half a marker may be the model's own ending, or a call that a grammar already holds it to.
        if self._utf8.getstate()[0] or parser.in_marker:
            return ()
        self._closing = True
        return self._limit.closing
