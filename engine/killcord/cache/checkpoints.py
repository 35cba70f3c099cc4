"""Where checkpoints are made, and which go, for models whose state cannot be rolled back.

A checkpoint hangs in the tree at its position, and lives only while some entry holds the cells under it.
docs/cache.md gives the rules in prose.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter

from killcord.cache.operations import Checkpoint
from killcord.cache.tree import Entry, Node, Tree
from killcord.values.sequence import Prompt

NEAR = 16  # tokens that are cheaper to compute again than to stop for
KEPT_LANDMARKS = (
    4  # on one path; more would let a conversation that is edited every turn wear the spacing down
)
# Two prompts often agree by chance on the first words of what differs, and a third may not.
_BRANCH_MARGIN = 64
_MOST_HINTS = 16
_STEPS_IN_A_STRETCH = 4

Placed = tuple[Node, Checkpoint]


class Checkpoints:
    def __init__(self, tree: Tree, step: int, counts: Counter[str]) -> None:
        self.bytes = 0
        self._tree = tree
        self._step = step
        self._counts = counts

    def along(self, entry: Entry, limit: int) -> list[Placed]:
        """Those on the entry's path up to `limit`, in order."""
        return [
            (node, node.checkpoints[position])
            for node in self._tree.path(entry)
            for position in sorted(node.checkpoints)
            if position <= limit
        ]

    def latest(self, entry: Entry, limit: int) -> Checkpoint | None:
        placed = self.along(entry, limit)
        return placed[-1][1] if placed else None

    def choose_stops(self, entry: Entry, prompt: Prompt, branch: int | None, now: int) -> None:
        """Decide where a sequence that starts with `entry.held` tokens will be checkpointed."""
        always = dict.fromkeys((prompt.last_user_start, prompt.reply_start), False)
        always |= dict.fromkeys(sorted(prompt.hints)[-_MOST_HINTS:], True)
        existing = {checkpoint.position: checkpoint for _, checkpoint in self.along(entry, entry.held)}
        for position, landmark in always.items():
            if position > entry.held:
                entry.stops[position] = landmark
            elif checkpoint := existing.get(position):
                _adopt(checkpoint, entry, landmark, now)

        previous = entry.held or -self._step
        for position in sorted({*prompt.message_starts, *prompt.seams, *entry.stops}):
            if position > entry.held and (position in entry.stops or position - previous >= self._step):
                entry.stops.setdefault(position, False)
                previous = position

        # A long stretch with no boundary, such as a document, bounds what a late follower computes again.
        far = _STEPS_IN_A_STRETCH * self._step
        for start, end in pairwise(sorted({entry.held, *entry.stops})):
            entry.stops |= dict.fromkeys(range(start + far, end - self._step + 1, far), False)

        if branch is not None:
            start = max((start for start in prompt.message_starts if start <= branch), default=0)
            self.want_branch(entry, max(start, branch - _BRANCH_MARGIN), now)
            self.want_branch(entry, branch, now)

    def want_branch(self, entry: Entry, position: int, now: int) -> None:
        """Have a landmark at `position`, or make one of a checkpoint just before it."""
        planned = max((stop for stop in entry.stops if stop <= position), default=0)
        made = self.latest(entry, min(position, entry.held))
        if planned and position - planned < NEAR:
            entry.stops[planned] = True
        elif made and position - made.position < NEAR:
            made.landmark, made.used_at = True, now
        elif position > entry.held and position >= NEAR:
            entry.stops[position] = True

    def make(self, entry: Entry, landmark: bool, now: int) -> Checkpoint | None:
        """One at the entry's end, to be saved; None if it is there already."""
        node = next(node for node in self._tree.path(entry) if node.end >= entry.held)
        if existing := node.checkpoints.get(entry.held):
            _adopt(existing, entry, landmark, now)
            return None
        checkpoint = node.checkpoints[entry.held] = Checkpoint(entry.held, entry.arrival, now, landmark)
        self._counts["checkpoints_made"] += 1
        return checkpoint

    def crowded(self, entry: Entry) -> list[Placed]:
        """Those of earlier requests on the entry's path that lie within a step of one that stays."""
        placed = self.along(entry, entry.held)
        landmarks = [checkpoint for _, checkpoint in placed if checkpoint.landmark]
        in_use = sorted(landmarks, key=attrgetter("used_at"))[-KEPT_LANDMARKS:]
        crowded, previous = [], -self._step
        for node, checkpoint in placed:
            stays = checkpoint.owner >= entry.arrival or checkpoint in in_use
            if stays or checkpoint.position - previous >= self._step:
                previous = checkpoint.position
            else:
                crowded.append((node, checkpoint))
        return crowded

    def stored(self, checkpoint: Checkpoint, state: bytes) -> None:
        checkpoint.state = state  # even if it has been evicted, since a fork may be planned on it
        if not checkpoint.evicted:
            self.bytes += len(state)

    def least_useful(self, now: int) -> Placed:
        """The one to evict next: that which saves the fewest tokens for the time since it was of use."""
        worth: dict[Placed, float] = {}
        latest: dict[Node | None, int] = {None: 0}
        for node in self._tree.nodes():
            latest[node] = latest[node.parent]
            for position, checkpoint in sorted(node.checkpoints.items()):
                if checkpoint.state is not None:
                    worth[node, checkpoint] = (position - latest[node]) / (1 + now - checkpoint.used_at)
                latest[node] = position
        return min(worth, key=worth.__getitem__)

    def without_cells(self, entry: Entry) -> list[Placed]:
        """Those on the entry's path whose cells nobody holds any more."""
        return [
            (node, checkpoint)
            for node, checkpoint in self.along(entry, entry.reached)
            if checkpoint.position > entry.held
            and all(other.held < checkpoint.position for other in node.entries)
        ]

    def evict(self, placed: Iterable[Placed]) -> None:
        for node, checkpoint in placed:
            del node.checkpoints[checkpoint.position]
            checkpoint.evicted = True
            self.bytes -= len(checkpoint.state or b"")
            self._counts["checkpoints_evicted"] += 1


def _adopt(checkpoint: Checkpoint, entry: Entry, landmark: bool, now: int) -> None:
    checkpoint.owner = max(checkpoint.owner, entry.arrival)
    checkpoint.landmark |= landmark
    checkpoint.used_at = now
