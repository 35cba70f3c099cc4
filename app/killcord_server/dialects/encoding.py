"""Replies as JSON, in parts that are each quick to make, so that a large one can be sent as it is made."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

_GAP = b"\0"  # which JSON never has


class LazyList:
    """Stands for `[describe(item) for item in items]`, of which only so many at once are ever made."""

    def __init__(self, describe: Callable[[Any], object], items: Sequence[Any], at_once: int = 16) -> None:
        self._describe = describe
        self._items = items
        self._at_once = at_once

    def parts(self) -> Iterator[bytes]:
        yield b"["
        for start in range(0, len(self._items), self._at_once):
            described = list(map(self._describe, self._items[start : start + self._at_once]))
            yield b"," if start else b""
            yield from json_parts(described, bare=True)
        yield b"]"


def json_parts(value: object, *, bare: bool = False) -> Iterator[bytes]:
    """`bare` leaves out the brackets around it."""
    lazy: list[LazyList] = []

    def set_aside(found: LazyList) -> msgspec.Raw:
        lazy.append(found)
        return msgspec.Raw(_GAP)

    data = msgspec.json.encode(value, enc_hook=set_aside)
    first, *others = (data[1:-1] if bare else data).split(_GAP)
    yield first
    for one, after in zip(lazy, others, strict=True):
        yield from one.parts()
        yield after


def sse(value: object) -> Iterator[bytes]:
    yield b"data: "
    yield from json_parts(value)
    yield b"\n\n"
