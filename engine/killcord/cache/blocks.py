"""What is kept outside the pool, in RAM and on disk, found by the tokens that led to it.

A conversation is stored as blocks of cells, so conversations that begin alike share their first blocks, and
a long one is copied a little at a time. A block's key is a hash of its namespace and all tokens to its end.
"""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from killcord.values.sequence import Sequence, common_length

BLOCK = 256  # tokens
TOKEN_BYTES = 4


def key_of(parent: bytes, tokens: bytes, is_state: bool = False) -> bytes:
    return hashlib.sha256(parent + bytes([is_state]) + tokens).digest()


@dataclass(eq=False, slots=True)
class Block:
    """The cells of these tokens, or else the state of a model after them."""

    parent: bytes  # the key of the whole block before it, or of the namespace
    start: int
    tokens: bytes
    is_state: bool
    may_persist: bool = True
    size: int = 0
    data: bytes | None = None  # while it is in RAM
    on_disk: bool = False
    is_passing: bool = False  # a state around a reply, which the next turn's states replace
    on_its_way: bool = False  # to RAM, from the pool or from the disk
    key: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.key = key_of(self.parent, self.tokens, self.is_state)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES


class Line:
    """A sequence's tokens, cut into blocks."""

    def __init__(self, sequence: Sequence) -> None:
        self.namespace, self.is_private = sequence.namespace, sequence.is_private
        data, size = sequence.tokens.tobytes(), BLOCK * TOKEN_BYTES
        self.pieces = [data[at : at + size] for at in range(0, len(data) + 1, size)]
        root = key_of(b"", self.namespace.encode())
        self.parents = list(accumulate(self.pieces[:-1], key_of, initial=root))
        # Each is read once until a new sequence is admitted, or two lines could evict each other for ever.
        self.fetched: set[bytes] = set()
        self.has_read = False

    def block(self, start: int, end: int, *, is_state: bool) -> Block:
        tokens = self.pieces[start // BLOCK][: (end - start) * TOKEN_BYTES]
        return Block(self.parents[start // BLOCK], start, tokens, is_state, not self.is_private)

    def state_at(self, position: int) -> Block:
        return self.block(position - position % BLOCK, position, is_state=True)


class DiskNews(NamedTuple):
    """A block was read in so many seconds. Without data, it is not on the disk any more."""

    key: bytes
    data: bytes | None = None
    seconds: float = 0


class Disk(Protocol):
    """No call waits for the disk."""

    @property
    def bytes_used(self) -> int: ...

    @property
    def is_behind(self) -> bool:
        """Whether so much waits to be written that more should not be offered."""

    def found(self) -> Iterable[Block]:
        """What was there at the start. It is given once."""

    def write(self, block: Block, data: bytes) -> None: ...

    def read(self, block: Block) -> None: ...

    def touch(self, blocks: list[Block]) -> None:
        """They were of use, and are to be deleted from the last to the first."""

    def delete(self, block: Block) -> None: ...

    def news(self) -> Iterator[DiskNews]: ...


class BlockStore:
    """RAM gives up the blocks that were used longest ago, and of one conversation the last first."""

    def __init__(self, disk: Disk | None, room: Callable[[], int]) -> None:
        self.disk = disk
        self.ram_bytes = 0
        self.by_key: dict[bytes, Block] = {}
        self._room = room
        self._in_ram: dict[Block, None] = {}  # the next to go first
        self._children: dict[tuple[bytes, bool], list[bytes]] = {}  # their tokens, sorted
        for block in disk.found() if disk else ():
            self._index(block)

    def closest(self, parent: bytes, tokens: bytes) -> tuple[Block | None, int]:
        """The cells after `parent` that begin with most of these tokens, and how many those are."""
        if whole := self.by_key.get(key_of(parent, tokens)):
            return whole, len(tokens) // TOKEN_BYTES
        children, wanted = self._children.get((parent, False), []), np.frombuffer(tokens, np.int32)
        at = bisect_left(children, tokens)
        neighbours = children[max(0, at - 1) : at + 1]
        shared, best = max(
            ((common_length(np.frombuffer(its, np.int32), wanted), its) for its in neighbours),
            default=(0, b""),
        )
        return self.by_key[key_of(parent, best)] if shared else None, shared

    def states(self, parent: bytes, tokens: bytes) -> list[Block]:
        """Those after `parent` and some of these tokens, the latest first."""
        children = self._children.get((parent, True), ())
        return [
            self.by_key[key_of(parent, its, True)] for its in reversed(children) if tokens.startswith(its)
        ]

    def expect(self, block: Block) -> None:
        """Its data is to come from the pool. Cells that it only extends are of no more use."""
        shorter, shared = (None, 0) if block.is_state else self.closest(block.parent, block.tokens)
        if shorter and shorter.end == block.start + shared:
            self.remove(shorter)
        block.on_its_way = True
        self._index(block)
        self._in_ram[block] = None

    def fetch(self, block: Block) -> None:
        assert self.disk
        block.on_its_way = True
        self._in_ram[block] = None
        self.disk.read(block)

    def arrived(self, block: Block, data: bytes) -> None:
        if self.by_key.get(block.key) is block and block.on_its_way:
            block.data, block.size, block.on_its_way = data, len(data), False
            self.ram_bytes += block.size
            self._persist(block)
            self.shrink()

    def left_disk(self, block: Block, *, was_being_read: bool) -> None:
        block.on_disk = False
        if block.data is None and (was_being_read or not block.on_its_way):
            self.remove(block)

    def touch(self, blocks: list[Block]) -> None:
        for block in reversed(blocks):
            if block in self._in_ram:
                self._in_ram[block] = self._in_ram.pop(block)

    def renew(self, blocks: list[Block]) -> None:
        """As `touch`, on the disk too."""
        self.touch(blocks)
        if self.disk:
            self.disk.touch([block for block in blocks if block.on_disk])
            for block in blocks:
                self._persist(block)

    def drop_expected(self) -> None:
        for block in [block for block in self._in_ram if block.on_its_way and not block.on_disk]:
            self.remove(block)

    def shrink(self) -> None:
        while self.ram_bytes > self._room():
            block = next(block for block in self._in_ram if block.data is not None)
            if block.on_disk:
                self._leave_ram(block)
            else:
                self.remove(block)

    def remove(self, block: Block) -> None:
        if self.by_key.get(block.key) is not block:
            return
        del self.by_key[block.key]
        self._leave_ram(block)
        children = self._children[family := (block.parent, block.is_state)]
        del children[bisect_left(children, block.tokens)]
        if not children:
            del self._children[family]
        if self.disk and block.on_disk:
            self.disk.delete(block)

    def _index(self, block: Block) -> None:
        self.by_key[block.key] = block
        insort(self._children.setdefault((block.parent, block.is_state), []), block.tokens)

    def _leave_ram(self, block: Block) -> None:
        self._in_ram.pop(block, None)
        self.ram_bytes -= 0 if block.data is None else block.size
        block.data = None

    def _persist(self, block: Block) -> None:
        if self.disk and block.may_persist and not block.on_disk and block.data is not None:
            block.on_disk = True
            self.disk.write(block, block.data)
