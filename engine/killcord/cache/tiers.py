"""Moves cells between the pool and the blocks below it: what to copy, when, and whether it pays."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import median

from killcord.backend.protocol import BackendInfo
from killcord.cache.blocks import BLOCK, Block, BlockStore, Line
from killcord.cache.checkpoints import NEAR
from killcord.cache.operations import Checkpoint, Export, Import, Keep, Operation, Restore
from killcord.values.events import Tier

_READS_AT_ONCE = 4  # so that a hang-up stops a restore
_KEPT_STATES = 3  # the last user message, the reply's start and its end. Landmarks are kept too.


class _Speed:
    """Of copying or reading. A block counts as at least a megabyte, for what any call costs."""

    def __init__(self) -> None:
        self._rates = deque[float](maxlen=8)  # in bytes a second

    def usual_seconds(self, size: int) -> float:
        return _weight([size]) / median(self._rates) if self._rates else math.inf

    def least_seconds(self, sizes: Iterable[int]) -> float:
        """A disturbance only ever adds time, so slowness is believed once it has shown several times."""
        return _weight(sizes) / max(self._rates) if len(self._rates) >= 3 else 0

    def learn(self, sizes: list[int], seconds: float) -> None:
        if sizes and seconds > 0:
            self._rates.append(_weight(sizes) / seconds)

    def doubt(self) -> None:
        """One that was once low would otherwise never be measured again."""
        if self._rates:
            self._rates[-1] *= 1.02


def _weight(sizes: Iterable[int]) -> int:
    return sum(max(size, 2**20) for size in sizes)


@dataclass(frozen=True, slots=True)
class Stored:
    """The pool gives the cells up to `start`, and these blocks take a sequence from there to `end`."""

    start: int
    end: int
    blocks: list[Block]
    tier: Tier
    known: int  # the tokens that it has in common with what was stored
    is_extended: bool  # and what was stored ends there

    @property
    def is_ready(self) -> bool:
        return all(block.data is not None for block in self.blocks)

    @property
    def furthest(self) -> int:
        """The last block comes whole, and is cut once it is in the pool."""
        return max(block.end for block in self.blocks)

    def operations(self, sequence_id: int) -> deque[Import]:
        """They hold the data, so the store may drop it meanwhile."""
        return deque(
            (Restore if block.is_state else Import)(
                sequence_id, block.data, min(block.end, self.end), block.end
            )
            for block in self.blocks
            if block.data is not None
        )


class Tiers:
    def __init__(
        self, model: BackendInfo, store: BlockStore, forecast: Callable[[int, int], float], seconds: float
    ) -> None:
        """A step copies for about `seconds`."""
        self.store = store
        self._model = model
        self._forecast = forecast
        self._seconds = seconds
        self._copying, self._reading_speed = _Speed(), _Speed()
        self._block_bytes = 0
        self._reading: set[bytes] = set()
        self._private: dict[str, list[Block]] = {}

    @property
    def blocks_a_step(self) -> int:
        seconds = self._copying.usual_seconds(self._block_bytes) if self._block_bytes else math.inf
        return max(1, int(self._seconds / seconds))

    def find(self, line: Line, limit: int, cells: int, usable: int, room: int) -> Stored | None:
        """The pool has `cells` of the first `limit` tokens, and can go on from `usable`. Takes at most
        `room` bytes, since all must be in RAM at once."""
        blocks, known, is_extended = self._cells(line, limit, cells, room)
        end = min(known, limit)
        if self._model.needs_checkpoints or not self._model.can_fork:
            states = self._states(line, usable, end if self._model.can_fork else limit)
            if (state := next((one for one in states if self._is_within_reach(line, one)), None)) is None:
                return None
            end, known, is_extended = state.end, max(known, state.end), is_extended or not blocks
            blocks = [*(block for block in blocks if block.start < end > cells), state]
        if end - usable < NEAR or not self._is_quicker(blocks, usable, end):
            return None
        start = min(cells, end) if blocks[0].is_state else blocks[0].start
        return Stored(start, end, blocks, "disk" if line.has_read else "ram", known, is_extended)

    def fetch(self, line: Line, stored: Stored) -> None:
        """Ask for the next few of its blocks that are only on the disk."""
        self.store.touch(stored.blocks)
        for block in stored.blocks:
            if (
                block.data is None
                and block.on_disk
                and (block.on_its_way or len(self._reading) < _READS_AT_ONCE)
            ):
                line.fetched.add(block.key)
                line.has_read = True
                if not block.on_its_way:
                    self._reading.add(block.key)
                    self.store.fetch(block)

    def save_cells(
        self, line: Line, sequence_id: int, start: int, end: int, most: float
    ) -> tuple[list[Operation], int]:
        """Copy what the store lacks of these cells, but at most so many blocks. Gives how far that got."""
        operations: list[Operation] = []
        chain = []
        for at in range(0, end, BLOCK):
            wanted = line.block(at, min(at + BLOCK, end), is_state=False)
            block, shared = self.store.closest(wanted.parent, wanted.tokens)
            if at + shared < wanted.end and wanted.end > start:
                if len(operations) >= most:
                    end = at
                    break
                self._expect(line, block := wanted)
                operations.append(Export(sequence_id, block))
            chain += [block] if block else []
        self.store.renew(chain)
        return operations, end

    def save_states(self, line: Line, checkpoints: list[Checkpoint], start: int) -> list[Operation]:
        """Of a line's checkpoints after `start`, those that a later prompt is likely to need."""
        operations: list[Operation] = []
        latest, states = checkpoints[-_KEPT_STATES:], []
        for checkpoint in checkpoints:
            if checkpoint.position > start and (checkpoint.landmark or checkpoint in latest):
                wanted = line.state_at(checkpoint.position)
                if wanted.key not in self.store.by_key:
                    wanted.is_passing = not checkpoint.landmark and checkpoint is not latest[0]
                    self._expect(line, wanted)
                    operations.append(Keep(checkpoint, wanted))
                states.append(self.store.by_key[wanted.key])
        if len(latest) == _KEPT_STATES and latest[0].position > start:
            for state in list(self._states(line, 0, latest[0].position - 1)):
                if state.is_passing and state not in states:
                    self.store.remove(state)
        self.store.renew(states)
        return operations

    def save_whole(self, line: Line, sequence_id: int, length: int) -> list[Operation]:
        """For a model whose memory can be copied only as a whole."""
        if (block := line.state_at(length)).key in self.store.by_key:
            return []
        self._expect(line, block)
        return [Export(sequence_id, block)]

    def arrived(self, block: Block, data: bytes) -> None:
        if block.end - block.start == BLOCK:
            self._block_bytes = len(data)
        self.store.arrived(block, data)

    def forget(self, namespace: str) -> None:
        for block in self._private.pop(namespace, ()):
            self.store.remove(block)

    def hear_from_disk(self) -> None:
        for key, data, seconds in self.store.disk.news() if self.store.disk else ():
            was_being_read = key in self._reading and bool(seconds)
            self._reading -= {key} if was_being_read else set()
            if block := self.store.by_key.get(key):
                if data is None:
                    self.store.left_disk(block, was_being_read=was_being_read)
                else:
                    self._reading_speed.learn([len(data)], seconds)
                    self.arrived(block, data)

    def learn(self, operations: Iterable[Operation], seconds: float) -> None:
        copies = [operation for operation in operations if isinstance(operation, Import | Export)]
        self._copying.learn(
            [len(it.data) if isinstance(it, Import) else it.block.size for it in copies], seconds
        )

    def _cells(self, line: Line, limit: int, cells: int, room: int) -> tuple[list[Block], int, bool]:
        blocks, known, is_extended = [], cells, False
        for index in range(cells // BLOCK, math.ceil(limit / BLOCK) if self._model.can_fork else 0):
            block, shared = self.store.closest(line.parents[index], line.pieces[index])
            if block is None or not self._is_within_reach(line, block) or (room := room - block.size) < 0:
                break
            blocks.append(block)
            known, is_extended = max(known, block.start + shared), block.start + shared == block.end
            if shared < BLOCK:
                break
        return blocks, known, is_extended

    def _states(self, line: Line, start: int, end: int) -> Iterator[Block]:
        """The latest first."""
        for index in range(end // BLOCK, start // BLOCK - 1, -1):
            yield from (
                one for one in self.store.states(line.parents[index], line.pieces[index]) if one.end <= end
            )

    def _is_within_reach(self, line: Line, block: Block) -> bool:
        may_come = block.data is not None or block.on_its_way or block.key not in line.fetched
        return may_come and block.end <= self._model.kv_tokens

    def _is_quicker(self, blocks: list[Block], start: int, end: int) -> bool:
        """Or slower by too little to tell."""
        seconds = self._copying.least_seconds(block.size for block in blocks)
        seconds += self._reading_speed.least_seconds(block.size for block in blocks if block.data is None)
        if seconds <= self._forecast(start, end - start) + self._seconds:
            return True
        self._copying.doubt()
        self._reading_speed.doubt()
        return False

    def _expect(self, line: Line, block: Block) -> None:
        self.store.expect(block)
        if line.is_private:
            self._private.setdefault(line.namespace, []).append(block)
