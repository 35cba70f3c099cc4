"""The prefix cache, as the scheduler sees it.

Between calls:
- every running or parked entry has one id, and at least one id is free;
- the ledger's cells are exactly those of these entries;
- a parked entry of a model with checkpoints ends at one;
- the checkpoints and the blocks in RAM are together within the budget.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from killcord.backend.protocol import BackendInfo
from killcord.cache.blocks import BLOCK, Block, BlockStore, Disk, Line
from killcord.cache.checkpoints import Checkpoints
from killcord.cache.eviction import IdleEntries
from killcord.cache.ledger import Ledger
from killcord.cache.matching import Match, best_match, explain
from killcord.cache.operations import Checkpoint, Clear, Cut, Forget, Import, Operation, Rewind, Save
from killcord.cache.saving import Saving
from killcord.cache.tiers import Tiers
from killcord.cache.tree import Entry, Tree
from killcord.values.events import CacheReport
from killcord.values.sequence import Sequence
from killcord.values.settings import Settings
from killcord.values.status import CacheStatus

_MOST_BYTES = 8 * 2**30
_LEAST_STEP = 256
# Of checkpoints, on average. A large dense model's cell has about as many, and is copied in far less time
# than its token is computed in.
_CHECKPOINT_BYTES_A_TOKEN = 2**18
_WORTH_REUSING = 64  # a known prefix this long that is computed from its start is a full recomputation


class PrefixCache:
    def __init__(
        self,
        model: BackendInfo,
        settings: Settings,
        forecast: Callable[[int, int], float],
        disk: Disk | None = None,
    ) -> None:
        """`forecast` is the time to compute so many tokens from a position on."""
        self.model = model
        budget = settings.checkpoint_bytes
        self.budget = min(model.spare_bytes // 4, _MOST_BYTES) if budget is None else budget
        self.counts = Counter[str]()
        self._settings = settings
        self._step = settings.checkpoint_step or max(
            _LEAST_STEP, model.state_bytes // _CHECKPOINT_BYTES_A_TOKEN
        )
        self._forecast = forecast
        self._disk = disk
        self._has_tiers = model.can_export and self.budget > 0
        self._now = 0  # counts admissions, which is all the time that eviction needs
        self._forget_blocks()
        self._empty()

    def _forget_blocks(self) -> None:
        self.store = BlockStore(self._disk, self._room_for_blocks)
        self.tiers = Tiers(self.model, self.store, self._forecast, self._settings.step_seconds / 2)

    def _empty(self) -> None:
        self.tree = Tree()
        self.ledger = Ledger(self.model.kv_tokens, self.model.sequence_ids)
        self.checkpoints = None
        if self.model.needs_checkpoints and self.model.can_fork:
            self.checkpoints = Checkpoints(self.tree, self._step, self.counts)
        self.idle = IdleEntries(self.tree, self.ledger, self.checkpoints, self._before_cut)
        self._saving = Saving(self.tiers, self.ledger, self.checkpoints)
        self._undoing: list[Operation] = []
        self._entries: dict[Sequence, Entry] = {}
        self._running: dict[Entry, Sequence] = {}
        self._restores: dict[Sequence, deque[Import]] = {}

    def clear(self, *, blocks_too: bool) -> None:
        """Start over, when the backend's memory is not what the ledger says. No sequence stays known."""
        self.store.drop_expected()
        if blocks_too:
            self._forget_blocks()
        self._empty()
        self.ledger.operations.append(Clear())

    def enter(self, sequence: Sequence) -> None:
        """Make a waiting sequence known, so that one that shares its prefix will stop where they part."""
        for running, its_sequence in self._running.items():
            self.tree.extend(running, its_sequence.tokens)
        entry = self._entries[sequence] = Entry(sequence.arrival, sequence.prompt.reply_start)
        self.tree.add(entry, sequence.namespace if self.model.can_fork else entry, sequence.tokens)
        if self.checkpoints:
            for other, shared in self.tree.overlaps(entry).items():
                if other.state == "running" and shared > other.held:
                    self.checkpoints.want_branch(other, min(shared, sequence.length - 1), self._now)

    def match(self, sequence: Sequence) -> Match:
        entry = self._entries[sequence]
        match = best_match(entry, sequence.length, self.tree.overlaps(entry), self.checkpoints)
        if not self.store.by_key:
            return match
        line = entry.line = entry.line or Line(sequence)
        beyond = match.promised if match.leader else match.length
        stored = self.tiers.find(line, sequence.length - 1, match.cells, beyond, self._room_for_blocks())
        if stored is None:
            return match
        # Cells that another is restoring are shared once they are there.
        coming = (
            min(its[-1].end, match.overlaps.get(self._entries[s], 0)) for s, its in self._restores.items()
        )
        waits = not stored.is_ready or max(coming, default=0) >= stored.start + BLOCK
        return replace(match, length=stored.end, checkpoint=None, leader=None, stored=stored, waits=waits)

    def fetch(self, sequence: Sequence, match: Match) -> None:
        if (line := self._entries[sequence].line) and match.stored:
            self.tiers.fetch(line, match.stored)

    def leader_of(self, match: Match) -> Sequence | None:
        return self._running[match.leader] if match.leader else None

    def fits(
        self, running: Collection[Sequence], newcomer: tuple[Sequence, Match] | None = None, spare: int = 0
    ) -> bool:
        """Whether all that these sequences want would fit, with everything else evicted."""
        room = self.model.kv_tokens - spare
        pending = {sequence: sequence.pending for sequence in running}
        for sequence in pending.keys() & self._restores.keys():
            pending[sequence] = (
                max(sequence.length, *(it.stored_end for it in self._restores[sequence])) - sequence.computed
            )
        if newcomer:
            sequence, match = newcomer
            pending[sequence] = (
                max(sequence.length, match.stored.furthest if match.stored else 0) - match.shared
            )
        wanted, window = sum(pending.values()), self.model.window
        # Window layers have a pool of their own, in which nothing is shared.
        if window and sum(min(sequence.length, window + more) for sequence, more in pending.items()) > room:
            return False
        if self.ledger.used + wanted <= room:
            return True
        prefixes = {self.id_of(sequence): sequence.computed for sequence in running}
        if newcomer and (source := newcomer[1].source) and newcomer[1].shared:
            prefixes.setdefault(source.sequence_id, newcomer[1].shared)
        return self.ledger.union(prefixes) + wanted <= room

    def start(self, sequence: Sequence, match: Match) -> CacheReport:
        """The sequence has `match.shared` tokens now, and `restore` brings it to `match.length`."""
        self._now += 1
        entry = self._entries[sequence]
        source = match.source.sequence_id if match.source and match.shared else None
        entry.sequence_id = self.ledger.open(source, match.shared, match.checkpoint)
        entry.state = "running"
        entry.held = entry.reached = match.shared
        self._running[entry] = sequence
        entry.line = None
        for other in self._entries.values():
            if other.line and sequence.state == "waiting":
                other.line.fetched.clear()
        if match.stored:
            self._restores[sequence] = match.stored.operations(entry.sequence_id)

        report, branched = explain(match, sequence.prompt, self._step)
        if sequence.state == "waiting":
            is_lost = not match.length and match.known >= _WORTH_REUSING
            self.counts.update(cached_tokens=match.length, full_recomputations=is_lost)
            if match.stored:
                self.counts[f"{match.stored.tier}_tokens"] += match.length - match.shared
        if match.checkpoint:
            match.checkpoint.used_at = self._now
            self.counts["checkpoints_restored"] += 1
        if self.checkpoints:
            branch = min(match.known, sequence.length - 1) if branched else None
            self.checkpoints.choose_stops(entry, sequence.prompt, branch, self._now)
            for shared in sorted({n for other, n in match.overlaps.items() if other.state == "waiting"}):
                self.checkpoints.want_branch(entry, min(shared, sequence.length - 1), self._now)
            if match.stored:
                entry.stops.setdefault(match.length, False)
        elif self._has_tiers and not self.model.can_fork and not sequence.is_private:
            entry.stops = {at: False for at in [sequence.prompt.reply_start] if at > match.length}
        self.make_room(0)
        return report

    def restore(self) -> Iterator[tuple[Sequence, int]]:
        """Copy a step's worth into the pool. Gives each sequence that has gained, and how far it is now."""
        for _ in range(self.tiers.blocks_a_step if self._restores else 0):
            if not self._restores:
                return
            sequence, operations = min(self._restores.items(), key=lambda item: len(item[1]))
            entry, operation = self._entries[sequence], operations.popleft()
            self.make_room(operation.stored_end - entry.held)
            self.ledger.operations.append(operation)
            self.ledger.grow(entry.sequence_id, operation.end - entry.held)
            entry.held = entry.reached = operation.end
            yield sequence, entry.held
            if not operations:
                del self._restores[sequence]
                self.advance(sequence)

    def save_ahead(self) -> None:
        self._saving.ahead(self.idle.parked)

    def hear_from_disk(self) -> None:
        if self._disk:
            self.tiers.hear_from_disk()
            self._keep_to_budget()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._disk) and any(entry.saved_to is not None for entry in self.idle.parked)

    def id_of(self, sequence: Sequence) -> int:
        return self._entries[sequence].sequence_id

    def cells_of(self, running: Iterable[Sequence]) -> int:
        return self.ledger.union({self.id_of(sequence): sequence.computed for sequence in running})

    def next_stop(self, sequence: Sequence) -> int:
        """A chunk must end here at the latest, since state can be saved only between steps."""
        if sequence in self._restores:
            return sequence.computed
        return min(self._entries[sequence].stops, default=sequence.length)

    def make_room(self, cells: int) -> None:
        self.idle.make_room(cells, self._now)

    def take_back(self, sequence: Sequence, mark: int | None) -> None:
        """The backend holds wrong guesses beyond what the sequence has computed."""
        place = self.id_of(sequence), sequence.computed
        self._undoing.append(Cut(*place) if mark is None else Rewind(*place, mark))

    def advance(self, sequence: Sequence) -> None:
        """Catch up with what the sequence has computed."""
        entry = self._entries[sequence]
        self.ledger.grow(entry.sequence_id, sequence.computed - entry.held)
        entry.held = entry.reached = sequence.computed
        if entry.stops:
            landmark = entry.stops.get(entry.held)
            entry.stops = {stop: kind for stop, kind in entry.stops.items() if stop > entry.held}
            if landmark is not None:
                self._checkpoint(sequence, entry, landmark)

    def leave(self, sequence: Sequence, *, keep: bool = True, resumes: bool = False) -> None:
        """What the sequence has computed stays for others, unless it cannot be trusted."""
        entry = self._entries.pop(sequence)
        if self._running.pop(entry, None) is None:
            self.tree.remove(entry)
            return
        lacks_state = self._restores.pop(sequence, None) and self.model.needs_checkpoints
        keep = keep and bool(entry.held) and not lacks_state
        if keep and (self.model.can_fork or resumes or sequence.state == "prefill"):
            entry.stops = {}
            self.tree.extend(entry, sequence.tokens)
            self._checkpoint(sequence, entry, landmark=False)
        if not (keep and self.model.can_fork):
            self.idle.discard(entry)
            return
        if self._has_tiers:
            entry.line, entry.saved_to = Line(sequence), None if sequence.is_private else 0
        self.idle.park(entry, self._now)

    def forget_if_unused(self, namespace: str) -> None:
        """For one that no later request can name. Pauses leave entries there."""
        if all(sequence.namespace != namespace for sequence in self._entries):
            root = self.tree.roots.get(namespace)
            for entry in (
                [entry for child in root.children.values() for entry in child.entries] if root else []
            ):
                self.idle.discard(entry)
            self.tiers.forget(namespace)

    def take_operations(self) -> list[Operation]:
        """The last step is undone first. An export, asked for meanwhile, would overwrite its mark."""
        operations, self._undoing, self.ledger.operations = self._undoing + self.ledger.operations, [], []
        return operations

    def forget_later(self, sequence_id: int) -> None:
        """For an id that is not the cache's own. Its cells come free before any others are needed."""
        self._undoing.append(Forget(sequence_id))

    def saved(self, what: Checkpoint | Block, data: bytes) -> None:
        if isinstance(what, Block):
            self.tiers.arrived(what, data)
        elif self.checkpoints:
            self.checkpoints.stored(what, data)
        self._keep_to_budget()

    def status(self) -> CacheStatus:
        running = self.cells_of(self._running.values())
        return CacheStatus(
            running_tokens=running,
            cached_tokens=self.ledger.used - running,
            entries=len(self.idle.parked),
            checkpoints=sum(len(node.checkpoints) for node in self.tree.nodes()),
            checkpoint_bytes=self.checkpoints.bytes if self.checkpoints else 0,
            ram_bytes=self.store.ram_bytes,
            disk_bytes=self._disk.bytes_used if self._disk else 0,
        )

    def _keep_to_budget(self) -> None:
        """Checkpoints and blocks each give way down to half of it."""
        self.store.shrink()
        while self.checkpoints and self.checkpoints.bytes > self.budget - self.store.ram_bytes:
            self.idle.evict_checkpoints([self.checkpoints.least_useful(self._now)])

    def _room_for_blocks(self) -> int:
        return self.budget - min(self.checkpoints.bytes if self.checkpoints else 0, self.budget // 2)

    def _checkpoint(self, sequence: Sequence, entry: Entry, landmark: bool) -> None:
        if self.checkpoints:
            if checkpoint := self.checkpoints.make(entry, landmark, self._now):
                self.ledger.operations.append(Save(entry.sequence_id, checkpoint))
            self.idle.evict_checkpoints(self.checkpoints.crowded(entry))
        elif self._has_tiers and not self.model.can_fork:
            self.ledger.operations += self.tiers.save_whole(Line(sequence), entry.sequence_id, entry.held)

    def _before_cut(self, entry: Entry, length: int) -> None:
        has_streams = any(sequence.state == "decode" for sequence in self._running.values())
        self._saving.before_cut(entry, length, has_streams=has_streams)
