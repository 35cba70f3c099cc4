"""Who runs, who waits, and whose prompt is computed next.

- A sequence takes a slot only when its prompt's turn comes, so long prompts cannot sit on them all.
- A prompt whose prefix another is computing waits for that, and gives it its turn.
- The tokens of the running sequences always fit the pool. When they outgrow it the youngest is paused.
"""

from bisect import insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from killcord.cache.matching import Match
from killcord.cache.prefixes import PrefixCache
from killcord.scheduling import tuning
from killcord.values.sequence import Sequence

_arrival = attrgetter("arrival")


class PromptTurn(NamedTuple):
    """A running sequence, and the most tokens that it can compute in one chunk."""

    sequence: Sequence
    tokens: int
    is_shortest: bool


class Admission:
    def __init__(self, slots: int, cache: PrefixCache) -> None:
        self.running: list[Sequence] = []  # both oldest first
        self.waiting: list[Sequence] = []
        self._slots = slots
        self._cache = cache
        self._arrivals = count()
        self._passes = 0
        self._matched: dict[Sequence, int] = {}  # what the cache had for each that waits, when last asked
        self._refused_after: dict[Sequence, int] = {}  # the youngest that ran when there was first no room

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence, *, keep: bool) -> None:
        self._take_out(sequence)
        self._cache.leave(sequence, keep=keep and not sequence.is_private)
        if sequence.is_private:
            self._cache.forget_if_unused(sequence.namespace)
        sequence.leave()

    def pause(self, sequence: Sequence) -> None:
        """Its cells become a cache entry like any other, and it resumes from what is left of that."""
        self._take_out(sequence)
        self._cache.leave(sequence, resumes=True)
        self._cache.counts["pauses"] += 1
        sequence.pause()
        self._enqueue(sequence)

    def start_over(self, *, blocks_too: bool = False) -> None:
        """Empty the backend's memory. The running sequences will be computed again."""
        for sequence in self.running:
            sequence.pause()
        sequences, self.running, self.waiting = self.running + self.waiting, [], []
        self._cache.clear(blocks_too=blocks_too)
        for sequence in sequences:
            self._enqueue(sequence)

    def preempt(self) -> None:
        """Those who came after an overdue prompt was refused may use the room, but only until it fits."""
        while not self._cache.fits(self.running):
            self.pause(self.running[-1])
        if (overdue := self._overdue()) and (refused_after := self._refused_after.get(overdue)) is not None:
            earlier = [sequence for sequence in self.running if sequence.arrival <= refused_after]
            if self._fits(overdue, self._match(overdue), earlier):
                while self.running != earlier and not self._fits(overdue, self._match(overdue), self.running):
                    self.pause(self.running[-1])

    def turns(self, *, long_ones_too: bool) -> Iterator[PromptTurn]:
        """The prompts in the order in which they go. Each is admitted only as it is asked for."""
        prompts = self._prefilling() + (self.waiting if self.has_free_slot else [])
        prompts.sort(key=self.rank)
        oldest, overdue = self._oldest(), self._overdue()
        given, refusals = set[Sequence](), 0
        for sequence in sorted(prompts, key=lambda sequence: sequence is not overdue):
            if not (long_ones_too or sequence is overdue or self._left(sequence) < tuning.SHORT_PROMPT):
                continue
            computes, end = sequence, sequence.length
            if not sequence.has_slot:
                if refusals >= tuning.MOST_REFUSALS or not self.has_free_slot:
                    continue
                match = self._match(sequence)
                if leader := self._cache.leader_of(match):
                    computes, end = leader, match.promised
                elif match.waits:
                    self._cache.fetch(sequence, match)
                    continue
                elif not self._admit(sequence, match):
                    refusals += 1
                    continue
            tokens = min(end, self._next_stop(computes)) - computes.computed
            if tokens > 0 and computes.state == "prefill" and computes not in given:
                if not given:
                    self._passes = 0 if sequence is oldest else self._passes + 1
                given.add(computes)
                yield PromptTurn(computes, tokens, sequence is prompts[0])

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < self._slots

    def rank(self, sequence: Sequence) -> tuple[int, int]:
        return self._left(sequence) // tuning.SHORT_PROMPT, sequence.arrival

    def _left(self, sequence: Sequence) -> int:
        return sequence.length - self._matched.get(sequence, sequence.computed)

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.state == "prefill" and sequence.pending]

    def _oldest(self) -> Sequence | None:
        return min(self.waiting[:1] + self._prefilling(), key=_arrival, default=None)

    def _overdue(self) -> Sequence | None:
        return self._oldest() if self._passes >= tuning.MOST_PASSES else None

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_arrival)
        self._cache.enter(sequence)
        self._match(sequence)

    def _take_out(self, sequence: Sequence) -> None:
        (self.running if sequence.has_slot else self.waiting).remove(sequence)
        self._matched.pop(sequence, None)
        self._refused_after.pop(sequence, None)

    def _match(self, waiting: Sequence) -> Match:
        match = self._cache.match(waiting)
        self._matched[waiting] = match.length
        return match

    def _admit(self, sequence: Sequence, match: Match) -> bool:
        if not self._fits(sequence, match, self.running):
            self._refused_after.setdefault(sequence, max(sequence.arrival, self.running[-1].arrival))
            return False
        self._take_out(sequence)
        insort(self.running, sequence, key=_arrival)
        sequence.admit(match.shared, match.length, self._cache.start(sequence, match))
        return True

    def _fits(self, sequence: Sequence, match: Match, beside: list[Sequence]) -> bool:
        return self._cache.fits(beside, (sequence, match), spare=tuning.HEADROOM * len(beside))

    def _next_stop(self, sequence: Sequence) -> int:
        # Logits depend a little on a batch's shape. A repeat of this request will compute only its last
        # token, so where the same reply is expected, compute that token on its own now too.
        alone = sequence.repeatable and sequence.pending > 1 and not self._cache.model.needs_checkpoints
        return min(self._cache.next_stop(sequence), sequence.length - alone)
