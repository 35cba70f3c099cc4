"""The scripted model's memory. Like llama.cpp's, it shares cells, and cannot always be rolled back."""

import hashlib
import struct
import zlib
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from killcord.values.sequence import Tokens

MemoryKind = Literal["attention", "window", "recurrent", "unforkable"]

WINDOW = 32
ROLLBACK = 3
STATE_BYTES = 1000
_STATE = struct.Struct("qI")  # its position, and a hash of what led there


def _no_tokens() -> Tokens:
    return np.empty(0, np.int32)


@dataclass(slots=True)
class _Line:
    tokens: Tokens = field(default_factory=_no_tokens)
    cells: Tokens = field(default_factory=_no_tokens)
    state: tuple[int, int] | None = (0, 0)


class ScriptedMemory:
    def __init__(self, kind: MemoryKind, cells: int, ids: int) -> None:
        self._kind = kind
        self._ids = ids
        self._owners = np.zeros(cells, np.int16)
        self.lines: dict[int, _Line] = {}
        self._marks = set[int]()
        self._last_step: dict[int, tuple[int, int]] = {}  # where each chunk began, and how many there were

    @property
    def cells_used(self) -> int:
        return int(np.count_nonzero(self._owners))

    def check(self, additions: dict[int, tuple[int, int]]) -> None:
        """Refuse a batch, given as each sequence's start and size, that llama.cpp would."""
        for sequence_id, (start, _) in additions.items():
            line = self._line(sequence_id)
            if start != len(line.tokens):
                raise RuntimeError(f"sequence {sequence_id} does not end at {start}")
            if self._kind != "attention" and (line.state is None or line.state[0] != start):
                raise RuntimeError(f"the state of sequence {sequence_id} is not that after {start} tokens")
        added = sum(size for _, size in additions.values())
        windows = sum(min(len(line.tokens), WINDOW) for line in self.lines.values() if line.state)
        if added + max(self.cells_used, windows if self._kind == "window" else 0) > len(self._owners):
            raise RuntimeError("the pool has no room for this batch")

    def append(self, additions: dict[int, Tokens]) -> None:
        free = np.flatnonzero(self._owners == 0).astype(np.int32)
        self._last_step |= {its_id: (len(self._line(its_id).tokens), len(additions)) for its_id in additions}
        for sequence_id, tokens in additions.items():
            line = self.lines.setdefault(sequence_id, _Line())
            cells, free = free[: len(tokens)], free[len(tokens) :]
            self._owners[cells] = 1
            line.cells = np.concatenate([line.cells, cells])
            line.tokens = np.concatenate([line.tokens, tokens])
            if self._kind != "attention" and line.state:
                line.state = (len(line.tokens), zlib.crc32(tokens.tobytes(), line.state[1]))

    def digest(self, sequence_id: int, length: int | None = None) -> bytes:
        """Depends on every cell and on the state, so a wrong one of either changes the output."""
        line = self.lines[sequence_id]
        return hashlib.blake2s(
            _STATE.pack(zlib.crc32(line.tokens[:length].tobytes()), self._error_of(line))
        ).digest()

    def fork(self, source: int, target: int, length: int, state: bytes | None) -> None:
        line = self._line(source)
        if self._kind == "unforkable" or len(self._line(target).tokens) or length > len(line.tokens):
            raise RuntimeError(f"cannot fork {length} tokens of sequence {source} into {target}")
        restored = _STATE.unpack_from(state) if state else None
        self.lines[target] = _Line(line.tokens[:length], line.cells[:length], restored)
        self._owners[line.cells[:length]] += 1

    def save(self, sequence_id: int) -> bytes:
        if (state := self._line(sequence_id).state) is None or self._kind == "attention":
            raise RuntimeError(f"sequence {sequence_id} has no state to save")
        whole = self.lines[sequence_id].tokens.tobytes() if self._kind == "unforkable" else b""
        return _STATE.pack(*state).ljust(STATE_BYTES) + whole

    def restore(self, sequence_id: int, state: bytes) -> None:
        self.append({sequence_id: np.frombuffer(state[STATE_BYTES:], np.int32)})
        self.lines[sequence_id].state = _STATE.unpack_from(state)

    def export_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        self._check_no_marks()
        if len(tokens := self._line(sequence_id).tokens) < end:
            raise RuntimeError(f"sequence {sequence_id} does not reach {end}")
        return np.append(np.int32(start), tokens[start:end]).tobytes()

    def import_cells(self, sequence_id: int, cells: bytes, end: int) -> None:
        self._check_no_marks()
        start, *tokens = np.frombuffer(cells, np.int32)
        if start != len(self._line(sequence_id).tokens) or self.cells_used + len(tokens) > len(self._owners):
            raise RuntimeError(f"sequence {sequence_id} cannot take {len(tokens)} cells at {start}")
        self.append({sequence_id: np.array(tokens[: end - start], np.int32)})
        self.lines[sequence_id].state = None

    def cut(self, sequence_id: int, length: int) -> None:
        line = self.lines[sequence_id]
        start, chunks = self._last_step.pop(sequence_id, (length + 1, 0))
        is_near = self._kind == "window" or (chunks == 1 and len(line.tokens) - start <= ROLLBACK + 1)
        if self._kind != "attention" and not (is_near and start <= length):
            raise RuntimeError(f"sequence {sequence_id} cannot be rolled back to {length}")
        self._owners[line.cells[length:]] -= 1
        if self._kind != "attention":
            line.state = (length, zlib.crc32(line.tokens[:length].tobytes()) ^ self._error_of(line))
        line.tokens, line.cells = line.tokens[:length], line.cells[:length]

    def mark(self, sequence_id: int, mark: int) -> None:
        if mark in self.lines:
            raise RuntimeError(f"mark {mark} is in use")
        self._marks.add(mark)
        self._copy(sequence_id, mark)

    def rewind(self, sequence_id: int, length: int, mark: int) -> None:
        if len(self.lines[mark].tokens) != length:
            raise RuntimeError(f"mark {mark} is not at {length}")
        self.forget(sequence_id)
        self._copy(mark, sequence_id)

    def forget(self, sequence_id: int) -> None:
        self._marks.discard(sequence_id)
        self._owners[self.lines.pop(sequence_id, _Line()).cells] -= 1

    def _copy(self, source: int, target: int) -> None:
        line = self.lines[target] = replace(self._line(source))
        self._owners[line.cells] += 1

    def _check_no_marks(self) -> None:
        if self._marks:
            raise RuntimeError("cells are copied through an id that may hold a mark")

    def _error_of(self, line: _Line) -> int:
        """A state that is right is the hash of all the tokens."""
        return (
            line.state[1] ^ zlib.crc32(line.tokens.tobytes())
            if self._kind != "attention" and line.state
            else 0
        )

    def _line(self, sequence_id: int) -> _Line:
        if not 0 <= sequence_id < self._ids:
            raise RuntimeError(f"there is no sequence {sequence_id}")
        return self.lines.get(sequence_id) or _Line()
