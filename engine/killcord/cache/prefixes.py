"""The prefix cache, as the scheduler sees it.

Between calls:
- every running or parked entry has one id, and at least one id is free;
- the ledger's cells are exactly those of these entries;
- a parked entry of a model with checkpoints ends at one;
- the checkpoints' bytes are within the budget.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from killcord.backend.protocol import BackendInfo
from killcord.cache.checkpoints import Checkpoints
from killcord.cache.eviction import IdleEntries
from killcord.cache.ledger import Ledger
from killcord.cache.matching import Match, best_match, explain
from killcord.cache.operations import Checkpoint, Clear, Cut, Forget, Operation, Save
from killcord.cache.tree import Entry, Tree
from killcord.values.events import CacheReport
from killcord.values.sequence import Sequence
from killcord.values.settings import Settings
from killcord.values.status import CacheStatus

_MOST_BYTES = 8 * 2**30
_WORTH_REUSING = 64  # a known prefix this long that is computed from its start is a full recomputation


class PrefixCache:
    def __init__(self, model: BackendInfo, settings: Settings) -> None:
        self.model = model
        self._step = settings.checkpoint_step
        budget = settings.checkpoint_bytes
        self.checkpoint_bytes = min(model.spare_bytes // 4, _MOST_BYTES) if budget is None else budget
        self.counts = Counter[str]()
        self._now = 0  # counts admissions, which is all the time that eviction needs
        self._empty()

    def _empty(self) -> None:
        self.tree = Tree()
        self.ledger = Ledger(self.model.kv_tokens, self.model.sequence_ids)
        self.checkpoints = None
        if self.model.needs_checkpoints and self.model.can_fork:
            self.checkpoints = Checkpoints(self.tree, self._step, self.checkpoint_bytes, self.counts)
        self.idle = IdleEntries(self.tree, self.ledger, self.checkpoints)
        self._entries: dict[Sequence, Entry] = {}
        self._running: dict[Entry, Sequence] = {}

    def clear(self) -> None:
        """Start over, when the backend's memory is not what the ledger says. No sequence stays known."""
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
        return best_match(entry, sequence.length, self.tree.overlaps(entry), self.checkpoints)

    def leader_of(self, match: Match) -> Sequence | None:
        return self._running[match.leader] if match.leader else None

    def fits(
        self, running: Collection[Sequence], newcomer: tuple[Sequence, Match] | None = None, spare: int = 0
    ) -> bool:
        """Whether all that these sequences want would fit, with everything else evicted."""
        room = self.model.kv_tokens - spare
        pending = {sequence: sequence.pending for sequence in running}
        if newcomer:
            pending[newcomer[0]] = newcomer[0].length - newcomer[1].length
        wanted, window = sum(pending.values()), self.model.window
        # Window layers have a pool of their own, in which nothing is shared.
        if window and sum(min(sequence.length, window + more) for sequence, more in pending.items()) > room:
            return False
        if self.ledger.used + wanted <= room:
            return True
        prefixes = {self.id_of(sequence): sequence.computed for sequence in running}
        if newcomer and (source := newcomer[1].source):
            prefixes.setdefault(source.sequence_id, newcomer[1].length)
        return self.ledger.union(prefixes) + wanted <= room

    def start(self, sequence: Sequence, match: Match) -> CacheReport:
        self._now += 1
        entry = self._entries[sequence]
        source = match.source.sequence_id if match.source else None
        entry.sequence_id = self.ledger.open(source, match.length, match.checkpoint)
        entry.state = "running"
        entry.held = entry.reached = match.length
        self._running[entry] = sequence

        report, branched = explain(match, sequence.prompt, self._step)
        known = match.known
        if sequence.state == "waiting":
            self.counts.update(
                cached_tokens=match.length, full_recomputations=not match.length and known >= _WORTH_REUSING
            )
        if match.checkpoint:
            match.checkpoint.used_at = self._now
            self.counts["checkpoints_restored"] += 1
        if self.checkpoints:
            branch = min(known, sequence.length - 1) if branched else None
            self.checkpoints.choose_stops(entry, sequence.prompt, branch, self._now)
            for shared in sorted({n for other, n in match.overlaps.items() if other.state == "waiting"}):
                self.checkpoints.want_branch(entry, min(shared, sequence.length - 1), self._now)
        self.idle.make_room(0, self._now)
        return report

    def id_of(self, sequence: Sequence) -> int:
        return self._entries[sequence].sequence_id

    def cells_of(self, running: Iterable[Sequence]) -> int:
        return self.ledger.union({self.id_of(sequence): sequence.computed for sequence in running})

    def next_stop(self, sequence: Sequence) -> int:
        """A chunk must end here at the latest, since state can be saved only between steps."""
        return min(self._entries[sequence].stops, default=sequence.length)

    def make_room(self, cells: int) -> None:
        self.idle.make_room(cells, self._now)

    def advance(self, sequence: Sequence, *, has_surplus: bool = False) -> None:
        """Catch up with what the sequence has computed. A surplus is of wrong guesses beyond that."""
        entry = self._entries[sequence]
        self.ledger.grow(entry.sequence_id, sequence.computed - entry.held)
        entry.held = entry.reached = sequence.computed
        if has_surplus:
            self.ledger.operations.append(Cut(entry.sequence_id, entry.held))
        if entry.stops:
            landmark = entry.stops.get(entry.held)
            entry.stops = {stop: kind for stop, kind in entry.stops.items() if stop > entry.held}
            if landmark is not None:
                self._checkpoint(entry, landmark)

    def leave(self, sequence: Sequence, *, keep: bool = True) -> None:
        """What the sequence has computed stays for others, unless it cannot be trusted."""
        entry = self._entries.pop(sequence)
        if self._running.pop(entry, None) is None:
            self.tree.remove(entry)
        elif keep and entry.held and self.model.can_fork:
            self.tree.extend(entry, sequence.tokens)
            entry.stops = {}
            self._checkpoint(entry, landmark=False)
            self.idle.park(entry, self._now)
        else:
            self.idle.discard(entry)

    def forget_if_unused(self, namespace: Hashable) -> None:
        """For one that no later request can name. Pauses leave entries there."""
        root = self.tree.roots.get(namespace)
        entries = [entry for child in root.children.values() for entry in child.entries] if root else []
        if all(entry.state in ("parked", "evicted") for entry in entries):
            for entry in entries:
                self.idle.discard(entry)

    def take_operations(self) -> list[Operation]:
        operations, self.ledger.operations = self.ledger.operations, []
        return operations

    def forget_later(self, sequence_id: int) -> None:
        """For an id that is not the cache's own. Its cells come free before any others are needed."""
        self.ledger.operations.append(Forget(sequence_id))

    def saved(self, checkpoint: Checkpoint, state: bytes) -> None:
        assert self.checkpoints
        self.checkpoints.stored(checkpoint, state)
        while placed := self.checkpoints.over_budget(self._now):
            self.idle.evict_checkpoints([placed])

    def status(self) -> CacheStatus:
        running = self.cells_of(self._running.values())
        return CacheStatus(
            running_tokens=running,
            cached_tokens=self.ledger.used - running,
            entries=len(self.idle.parked),
            checkpoints=sum(len(node.checkpoints) for node in self.tree.nodes()),
            checkpoint_bytes=self.checkpoints.bytes if self.checkpoints else 0,
        )

    def _checkpoint(self, entry: Entry, landmark: bool) -> None:
        if self.checkpoints:
            if checkpoint := self.checkpoints.make(entry, landmark, self._now):
                self.ledger.operations.append(Save(entry.sequence_id, checkpoint))
            self.idle.evict_checkpoints(self.checkpoints.crowded(entry))
