"""Keeps the control markers that a template writes apart from the same characters typed by a user.

Before rendering, `escape` puts a sentinel in front of every place in a message where a marker could
begin. After rendering, `split` takes only markers without one, and removes the sentinels. The sentinel
is half a surrogate pair, which no accepted request contains, so it cannot be typed.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from killcord.backend.protocol import Marker

_SENTINEL = "\udc00"
_WHITESPACE = " \t\n\r\v\f"  # what llama.cpp strips beside a marker


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def unescape(text: str) -> str:
    return text.replace(_SENTINEL, "")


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
        openings = _any_of(text[:2] for text in self._by_text)
        initials = _any_of(text[0] for text in self._by_text)
        visible = _any_of(text for text, marker in self._by_text.items() if marker.visible)
        self._opening = re.compile(openings)
        self._visible = re.compile(visible)
        # An initial at the very end could be completed by whatever the template writes next.
        could_begin = rf"(?={openings}|(?:{initials})\s*\Z)"
        self._escapable = re.compile(could_begin)
        self._escapable_from_model = re.compile(f"{could_begin}(?!{visible})")
        self._tag_names = {text[1:-1].lstrip("/") for text in self._by_text if text[0] + text[-1] == "<>"}

    def escape(self, text: str, *, from_model: bool = False) -> str:
        """Visible markers in the model's own turns, such as `<think>`, stay what it wrote."""
        return (self._escapable_from_model if from_model else self._escapable).sub(_SENTINEL, text)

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
        start, strip_start = 0, False
        for position, marker in self._find(rendered):
            text = rendered[start:position]
            yield from self._plain(text.rstrip(_WHITESPACE) if marker.strips_left else text, strip_start)
            yield marker
            start, strip_start = position + len(marker.text), marker.strips_right
        yield from self._plain(rendered[start:], strip_start)

    def _find(self, rendered: str) -> Iterator[tuple[int, Marker]]:
        position = 0
        while opening := self._opening.search(rendered, position):
            start = opening.start()
            position = start + 1
            if rendered[start - 1 : start] == _SENTINEL:
                continue
            for length in self._lengths:
                if marker := self._by_text.get(rendered[start : start + length]):
                    yield start, marker
                    position = start + len(marker.text)
                    break

    def _plain(self, text: str, strip_start: bool) -> Iterator[str]:
        text = unescape(text.lstrip(_WHITESPACE) if strip_start else text)
        # llama.cpp recognises visible markers even in plain text, unless they are cut in two.
        start = 0
        for typed in self._visible.finditer(text):
            yield text[start : typed.start() + 1]
            start = typed.start() + 1
        if start < len(text):
            yield text[start:]
