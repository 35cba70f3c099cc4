"""A radix tree over the tokens of every sequence that the engine knows: waiting, running or finished.

Every entry ends exactly at the end of a node, and a node lists the entries that pass through it.
No node is without entries, and none could be joined with its only child.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from killcord.cache.blocks import Line
from killcord.cache.operations import Checkpoint
from killcord.values.sequence import Tokens, common_length


@dataclass(eq=False, slots=True)
class Entry:
    """What the cache knows of one sequence, from its arrival until some time after its eviction."""

    arrival: int
    reply_start: int  # where its prompt stops being what a follow-up would repeat
    state: Literal["waiting", "running", "parked", "evicted"] = "waiting"
    sequence_id: int = -1  # while it is running or parked
    held: int = 0  # tokens whose cells it has
    reached: int = 0  # the most that it ever had, which tells an evicted prefix from a new one
    used_at: int = 0
    stops: dict[int, bool] = field(default_factory=dict)  # checkpoints to make, and which are landmarks
    line: Line | None = None  # for the tiers, while it waits or is parked
    saved_to: int | None = None  # how far it has been copied ahead of its eviction, while that goes on


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    start: int
    tokens: Tokens
    entries: dict[Entry, None] = field(default_factory=dict)
    children: "dict[int, Node]" = field(default_factory=dict)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)  # by position, in (start, end]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Tree:
    def __init__(self) -> None:
        self.roots: dict[Hashable, Node] = {}  # one for each namespace, with no tokens
        self._ends: dict[Entry, tuple[Hashable, Node]] = {}

    def add(self, entry: Entry, namespace: Hashable, tokens: Tokens) -> None:
        root = self.roots.setdefault(namespace, Node(None, 0, tokens[:0].copy()))
        self._ends[entry] = namespace, root
        self.extend(entry, tokens)

    def extend(self, entry: Entry, tokens: Tokens) -> None:
        """`tokens` are all of the entry's, beginning with those that it has."""
        namespace, node = self._ends[entry]
        former_end = node
        while node.end < len(tokens):
            rest = tokens[node.end :]
            if (child := node.children.get(int(rest[0]))) is None:
                child = node.children[int(rest[0])] = Node(node, node.end, rest.copy())
            elif (shared := common_length(child.tokens, rest)) < len(child.tokens):
                child = _split(child, shared)
            node = child
            node.entries[entry] = None
        self._ends[entry] = namespace, node
        _join_with_child(former_end)

    def remove(self, entry: Entry) -> None:
        path = self.path(entry)
        namespace, _ = self._ends.pop(entry)
        for node in reversed(path):
            del node.entries[entry]
            if node.entries:
                _join_with_child(node)
            elif node.parent:
                del node.parent.children[int(node.tokens[0])]
        if not self.roots[namespace].children:
            del self.roots[namespace]

    def path(self, entry: Entry) -> list[Node]:
        path = []
        _, node = self._ends[entry]
        while node.parent:
            path.append(node)
            node = node.parent
        return path[::-1]

    def overlaps(self, entry: Entry) -> dict[Entry, int]:
        """The length of the common prefix with each other entry that has one."""
        lengths: dict[Entry, int] = {}
        for node in self.path(entry):
            lengths.update(dict.fromkeys(node.entries, node.end))
        del lengths[entry]
        return lengths

    def nodes(self) -> Iterator[Node]:
        """Each before its children."""
        stack = list(self.roots.values())
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()


def _split(node: Node, length: int) -> Node:
    """Put a new node above `node`, which stays the one that entries end at."""
    assert node.parent
    upper = Node(node.parent, node.start, node.tokens[:length].copy(), dict(node.entries))
    upper.checkpoints = {at: node.checkpoints.pop(at) for at in list(node.checkpoints) if at <= upper.end}
    node.parent.children[int(upper.tokens[0])] = upper
    node.parent, node.start, node.tokens = upper, upper.end, node.tokens[length:].copy()
    upper.children[int(node.tokens[0])] = node
    return upper


def _join_with_child(node: Node) -> None:
    if node.parent and len(node.children) == 1:
        (child,) = node.children.values()
        if len(child.entries) == len(node.entries):
            child.parent, child.start = node.parent, node.start
            child.tokens = np.concatenate([node.tokens, child.tokens])
            child.checkpoints |= node.checkpoints
            node.parent.children[int(node.tokens[0])] = child
