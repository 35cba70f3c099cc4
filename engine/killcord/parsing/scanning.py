"""Reads text that arrives in pieces, for parsers written as generators: they yield when they need more.

Each method gives the same result however the text is cut, and looks ahead by a bounded amount.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from functools import cached_property
from typing import TypeVar

from killcord.parsing.formats import ATOM, EXTRAS, FIELDS, KEY, MARKER, NAME, WORD
from killcord.values.tools import NAME_CHARACTER

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Sink = Callable[[str], object]

GAP = r"[ \t\r\n]{0,32}"
SPACE = re.compile(r"\s*")
_PUNCTUATION = frozenset("{}[]:,")
_GROUPS = {NAME: "name", KEY: "key", WORD: "word"}


class Malformed(Exception):
    """The text is not what its format says, or ends too soon."""


def between_gaps(spelling: str) -> list[str]:
    """Cut at the places where models write more or less whitespace than they were taught."""
    parts: list[str] = []
    last = " "
    for atom in ATOM.findall(spelling):
        after_marker = MARKER.fullmatch(last) and (atom == NAME or MARKER.fullmatch(atom))
        if not atom.isspace():
            if last.isspace() or after_marker or _PUNCTUATION & {last, atom}:
                parts.append("")
            parts[-1] += atom
        last = atom
    return parts


class Pattern:
    """One of a format's strings. Unless `exact`, it has fields, and whitespace varies in and before it."""

    def __init__(self, spelling: str, *, exact: bool = False) -> None:
        self.spelling = spelling
        whole, begun = [], []
        left = Counter(spelling)
        for part in [spelling] if exact else between_gaps(spelling):
            whole.append("" if exact else GAP)
            begun.append(whole[-1])
            for character in part:
                regex = re.escape(character) if exact else FIELDS.get(character, re.escape(character))
                left[character] -= 1
                if character in _GROUPS and not (exact or left[character]):
                    whole.append(f"(?P<{_GROUPS[character]}>{regex}{'?' if character == KEY else ''})")
                else:
                    whole.append(regex)
                half_a_marker = r"(?:<[|a-z]{0,11}\Z)?" if character == EXTRAS else ""
                begun.append(rf"(?:{regex}{half_a_marker}|\Z)")
        name_ends = f"(?=.)(?!{NAME_CHARACTER})" if spelling.rstrip().endswith(NAME) and not exact else ""
        self.whole = re.compile("".join(whole) + name_ends, re.DOTALL)
        self.begun_source = "".join(begun)

    @cached_property
    def begun(self) -> re.Pattern[str]:
        return re.compile(self.begun_source)


class Patterns:
    """Alternatives, of which the earlier is preferred."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.each = tuple(patterns)

    @cached_property
    def begun(self) -> re.Pattern[str]:
        return re.compile("|".join([*(pattern.begun_source for pattern in self.each), r"\Z"]))

    @classmethod
    def of(cls, *spellings: str, exact: bool = False) -> "Patterns":
        return cls(Pattern(spelling, exact=exact) for spelling in spellings)


Found = tuple[Pattern, re.Match[str]]


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        # If the text ends in this many characters of a pattern, or more, they are dropped.
        self.drops_from = math.inf
        self.position = 0  # characters taken in all
        self.record: list[str] | None = None  # gets what is taken
        self._text = ""
        self._at = 0

    @property
    def held(self) -> str:
        return self._text[self._at :]

    def add(self, text: str) -> None:
        self._text, self._at = self.held + text, 0

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self.position += len(text)
        if self.record is not None:
            self.record.append(text)
        return text

    def peek(self, count: int = 1) -> Reading[str]:
        """Less only at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def next(self) -> Reading[str]:
        if not (yield from self.peek()):
            raise Malformed
        return self.take(1)

    def skip(self, literal: str) -> Reading[bool]:
        for length in range(1, len(literal) + 1):
            if (yield from self.peek(length)) != literal[:length]:
                return False
        self.take(len(literal))
        return True

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """`characters` is a class with a star."""
        while True:
            found = characters.match(self._text, self._at)
            if found and (text := self.take(found.end() - self._at)) and sink:
                sink(text)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def first(self, patterns: Patterns) -> Reading[Found | None]:
        """Take the first of them that stands right here."""
        for pattern in patterns.each:
            while not (found := pattern.whole.match(self._text, self._at)):
                if not pattern.begun.fullmatch(self._text, self._at):
                    break
                if self.ended:
                    if len(self.held.strip()) < self.drops_from:
                        break
                    self.take(len(self.held))
                    return None
                yield
            if found:
                self.take(found.end() - self._at)
                return pattern, found
        return None

    def until(self, patterns: Patterns, sink: Sink) -> Reading[Found | None]:
        """Pass text on up to the next of them, and take that. None at the end."""
        while True:
            candidate = patterns.begun.search(self._text, self._at)
            if candidate and candidate.start() > self._at:
                sink(self.take(candidate.start() - self._at))
            if self._at < len(self._text):
                if found := (yield from self.first(patterns)):
                    return found
                sink(self.take(1))
            elif self.ended:
                return None
            else:
                yield
