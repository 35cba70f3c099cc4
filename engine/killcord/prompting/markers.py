"""Keeps the control markers that a template writes apart from the same characters typed by a user.

Before rendering, `escape` puts a sentinel in front of every place in a message where a marker could
begin. After rendering, `split` takes only markers without one, and removes the sentinels. The sentinel
is half a surrogate pair, which no accepted request contains, so it cannot be typed.
"""

import re
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import chain
from typing import Any

from killcord.backend.protocol import Marker

_SENTINEL = "\udc00"
_WHITESPACE = " \t\n\r\v\f"  # what llama.cpp strips beside a marker
_BLOCK = 2**14  # characters for one search or replacement, during which no other thread runs
_SOME_WHITESPACE = re.compile(f"[{_WHITESPACE}]{{1,{_BLOCK}}}")


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def unescape(text: str) -> str:
    if len(text) <= _BLOCK:
        return text.replace(_SENTINEL, "")
    return "".join(unescape(text[at : at + _BLOCK]) for at in range(0, len(text), _BLOCK))


def as_unique(text: str) -> str:
    """The same text in the prompt, but equal to nothing that a template compares it with."""
    return text + _SENTINEL


class _Escaped(str):
    """Templates print lists and dicts with `repr`, which would spell the sentinel out and bare the marker."""

    def __repr__(self) -> str:
        return "'" + _SENTINEL.join(repr(part)[1:-1] for part in self.split(_SENTINEL)) + "'"


class Markers:
    def __init__(self, markers: Iterable[Marker], template: str) -> None:
        # Vocabularies also hold added tokens that are plain text, such as runs of spaces and HTML
        # tags. A visible token is a marker only if the template gives it a meaning.
        self._by_text = {
            marker.text: marker
            for marker in markers
            if marker.text.strip() and (not marker.visible or marker.text in template)
        }
        self._lengths = sorted({len(text) for text in self._by_text}, reverse=True)
        self._longest = max(self._lengths, default=0)
        self._opening = re.compile(_any_of(text[:2] for text in self._by_text))
        self._initial = re.compile(_any_of(text[0] for text in self._by_text))
        self._visible = re.compile(_any_of(text for text, marker in self._by_text.items() if marker.visible))
        self._tag_names = {text[1:-1].lstrip("/") for text in self._by_text if text[0] + text[-1] == "<>"}

    def escape(self, text: str, *, from_model: bool = False) -> str:
        """Visible markers in the model's own turns, such as `<think>`, stay what it wrote."""
        if len(text) <= _BLOCK and not self._initial.search(text):
            return text
        # An initial at the very end could be completed by whatever the template writes next.
        last = max(0, _stripped_end(text, 0, len(text)) - 1)
        escaped, start = StringIO(), 0
        for at in chain(self._starts(self._opening, text, 0, last), self._starts(self._initial, text, last)):
            if not (from_model and self._visible.match(text, at)):
                escaped.write(text[start:at])
                escaped.write(_SENTINEL)
                start = at
        escaped.write(text[start:])
        return escaped.getvalue()

    def escape_all(self, value: Any) -> Any:
        """Every string in a JSON value."""
        if isinstance(value, dict):
            return {self._escape_key(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_all, value))
        if isinstance(value, str) and (escaped := self.escape(value)) != value:
            return _Escaped(escaped)
        return value

    def _escape_key(self, key: str) -> Any:
        # Some templates make a tag of each key.
        is_tag = key.partition(">")[0].lstrip("/") in self._tag_names
        return _Escaped(_SENTINEL + self.escape(key)) if is_tag else self.escape_all(key)

    def split(self, rendered: str) -> Iterator[Marker | str]:
        """Yield markers, and plain text cut so that the tokenizer finds no marker in any one piece."""
        start = taken = 0
        for at in self._starts(self._opening, rendered):
            if at < taken or not (marker := self._marker_at(rendered, at)):
                continue
            end = _stripped_end(rendered, start, at, _WHITESPACE) if marker.strips_left else at
            if start < end:
                yield from self.plain(unescape(rendered[start:end]))
            yield marker
            start = taken = at + len(marker.text)
            while marker.strips_right and (stripped := _SOME_WHITESPACE.match(rendered, start)):
                start = stripped.end()
        yield from self.plain(unescape(rendered[start:]))

    def plain(self, text: str) -> Iterator[str]:
        """llama.cpp recognises visible markers even in plain text, unless they are cut in two."""
        start = 0
        if len(text) > _BLOCK or self._visible.search(text):
            for at in self._starts(self._visible, text):
                yield text[start : at + 1]
                start = at + 1
        if start < len(text):
            yield text[start:]

    def _marker_at(self, rendered: str, at: int) -> Marker | None:
        if rendered[at - 1 : at] != _SENTINEL:
            for length in self._lengths:
                if marker := self._by_text.get(rendered[at : at + length]):
                    return marker
        return None

    def _starts(
        self, pattern: re.Pattern[str], text: str, start: int = 0, end: int | None = None
    ) -> Iterator[int]:
        """Of matches no longer than a marker, also where they overlap."""
        end = len(text) if end is None else end
        for at in range(start, end, _BLOCK):
            stop = min(at + _BLOCK, end)
            found = pattern.search(text, at, stop + self._longest)
            while found and (position := found.start()) < stop:
                yield position
                found = pattern.search(text, position + 1, stop + self._longest)


def _stripped_end(text: str, start: int, end: int, whitespace: str | None = None) -> int:
    while end > start:
        block = max(start, end - _BLOCK)
        if kept := text[block:end].rstrip(whitespace):
            return block + len(kept)
        end = block
    return start
