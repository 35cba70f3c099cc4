"""Keeps from llguidance what would overflow its stack, which ends the process, or hold a thread for long."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from killcord.chat.lark import Unenforceable
from killcord.chat.schemas import Schema, target_of

MAX_PARTS = 5000
MAX_REACH = 300  # a stack of 8 MB overflows at between 1,000 and 2,000
MAX_REPETITIONS = 1000


def check_patterns(patterns: Iterable[str]) -> None:
    """Their nesting needs no bound of ours: the parser of regexes has one."""
    if sum(pattern.count(sign) for pattern in patterns for sign in "?*+{") > MAX_REPETITIONS:
        raise Unenforceable(f"it has more than {MAX_REPETITIONS} of ? * + {{ in patterns")


def check_schema(root: Schema) -> None:
    parts = list(_parts(root))
    if len(parts) > MAX_PARTS:
        raise Unenforceable(f"it has more than {MAX_PARTS} objects, lists and entries of lists")
    objects = [part for part in parts if isinstance(part, Mapping)]
    for part in objects:
        check_patterns([part["pattern"]] if isinstance(part.get("pattern"), str) else [])
        check_patterns(part["patternProperties"] if isinstance(part.get("patternProperties"), dict) else [])
    names = ["$id", *("id" for part in objects if "draft-04" in str(part.get("$schema")))][:2]
    rebased = any(isinstance(part.get(name), str) for part in objects[1:] for name in names)
    _Reach(root, rebased).visit(root)


def _parts(node: object) -> Iterator[object]:
    """All that may become a rule. The plain values of an `enum` become one between them."""
    yield node
    if isinstance(node, list):
        for item in node:
            yield from _parts(item)
    elif isinstance(node, Mapping):
        for key, value in node.items():
            if key == "enum" and isinstance(value, list):
                yield from _parts(_containers(value))
            elif isinstance(value, Mapping | list | bool):
                yield from _parts(value)


def _containers(values: Iterable[object]) -> list[Any]:
    return [value for value in values if isinstance(value, Mapping | list)]


class _Reach:
    """The depth with references followed. A circle, found in Tarjan's way, counts with all of its parts."""

    def __init__(self, root: Schema, rebased: bool) -> None:
        self._root = root
        self._rebased = rebased  # an inner id changes where references lead
        self._open: dict[int, int] = {}  # parts whose circle may still grow, with their positions
        self._depths: dict[int, int] = {}

    def visit(self, node: Any) -> tuple[int, int]:
        """The first open part that it leads back to, and the depth of what lies beyond its circle."""
        if id(node) in self._depths:
            return MAX_REACH, self._depths[id(node)]
        if id(node) in self._open:
            return self._open[id(node)], 0
        position = back = self._open[id(node)] = len(self._open)
        depth = 0
        self._check(len(self._open))
        for follower in self._followers(node):
            other, beyond = self.visit(follower)
            back, depth = min(back, other), max(depth, beyond)
        if back == position:
            depth += len(self._open) - position
            self._check(depth)
            while len(self._open) > position:
                self._depths[self._open.popitem()[0]] = depth
        return back, depth

    def _followers(self, node: Any) -> list[Any]:
        if isinstance(node, list):
            return _containers(node)
        if not isinstance(reference := node.get("$ref"), str):
            return _containers(node.values())
        # What cannot be followed here could lead anywhere, and so does the root.
        target = None if self._rebased or "%" in reference else target_of(reference, self._root)
        return _containers([*node.values(), self._root if target is None else target])

    @staticmethod
    def _check(depth: int) -> None:
        if depth > MAX_REACH:
            raise Unenforceable(f"it is nested more than {MAX_REACH} deep once its references are followed")
