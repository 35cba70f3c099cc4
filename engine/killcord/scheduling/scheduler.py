"""Decides what each step computes.

- Every stream advances in every step. Prompts fill the rest of the step's time.
- Over any longer stretch, prompts get at most half of the time while there are streams.
- Short prompts go first, but the oldest is passed over only a few times in a row.
- A sequence takes a slot only when its prompt's turn comes, so long prompts cannot sit on them all.
- A prompt whose prefix another is computing waits for that, and gives it its turn.
- The tokens of the running sequences always fit the pool. When they outgrow it the youngest is paused.
"""

from bisect import insort
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from killcord.backend.protocol import Chunk
from killcord.cache.matching import Offer
from killcord.cache.prefixes import PrefixCache
from killcord.scheduling.cost import Load, StepCost
from killcord.scheduling.plan import Plan, Work
from killcord.scheduling.sequence import Sequence

SMALLEST_CHUNK = 64  # below this, llama.cpp's CPU attention leaves its tiled path and prefill crawls
MOST_PASSES = 3
PROMPT_BURST_SECONDS = 0.5  # lets a crowd that arrives together start together
_SIMILAR_LENGTH = 128  # prompts this close in length keep their order of arrival
_HEADROOM = 32  # cells for each running sequence, so that admitting one does not at once pause another
_MOST_REFUSALS = 16  # in one step, so that a long queue before a full pool does not slow the streams

_arrival = attrgetter("arrival")


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    max_batch: int
    step_seconds: float
    whole_prompts: bool = False  # an embedding cannot be computed in chunks


class Scheduler:
    def __init__(self, limits: Limits, cache: PrefixCache, cost: StepCost) -> None:
        self.running: list[Sequence] = []  # both oldest first
        self.waiting: list[Sequence] = []
        self.cache = cache
        self._limits = limits
        self._cost = cost
        self._arrivals = count()
        self._passes = 0
        self._prompt_lead = 0.0  # seconds that prompts have had beyond what streams have had

    def submit(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence, *, keep: bool = True) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.leave(sequence, keep=keep)

    def pause(self, sequence: Sequence) -> None:
        """Its cells become a cache entry like any other, and it resumes from what is left of that."""
        self.remove(sequence)
        self._enqueue(sequence)
        self.cache.counts["pauses"] += 1

    def start_over(self) -> None:
        """Empty the backend's memory. The running sequences will be computed again."""
        sequences = self.running + self.waiting
        self.running, self.waiting = [], []
        self.cache.clear()
        for sequence in sequences:
            sequence.computed = 0
            self._enqueue(sequence)

    def plan(self) -> Plan:
        while not self.cache.fits(self.running):
            self.pause(self.running[-1])

        oldest = min(
            [*self.waiting[:1], *(s for s in self.running if not s.streaming)], key=_arrival, default=None
        )
        if oldest and self._passes >= MOST_PASSES:
            self._clear_way_for(oldest)

        streams = [sequence for sequence in self.running if sequence.streaming]
        # More than one token is pending where a grammar has forced some.
        sizes = {
            sequence: min(sequence.pending, self._limits.max_batch // len(streams)) for sequence in streams
        }
        load = Load(
            streams=sum(sizes.values()), stream_depth=sum(s.computed * size for s, size in sizes.items())
        )
        if not sizes:
            self._prompt_lead = 0
        if oldest and self._prompt_lead <= PROMPT_BURST_SECONDS:
            load = self._add_prompts(sizes, load, oldest)
        self.cache.make_room(sum(sizes.values()))
        work = [self._work(sequence, size) for sequence, size in sizes.items()]
        return Plan(self.cache.take_operations(), work, load, self._cost.seconds(load))

    def commit(self, plan: Plan, seconds: float) -> None:
        """Record that the plan was computed in `seconds`."""
        for sequence, chunk in plan.work:
            self.cache.advance(sequence, len(chunk.tokens))
        if plan.load.streams:
            on_prompts = seconds * self._cost.prompt_seconds(plan.load) / plan.expected_seconds
            self._prompt_lead = max(0, self._prompt_lead + on_prompts - (seconds - on_prompts))
        self._cost.learn(plan.load, seconds)

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_arrival)
        self.cache.enter(sequence)
        sequence.expected_cached = self.cache.offer(sequence).length

    def _clear_way_for(self, overdue: Sequence) -> None:
        """Those who came after it was refused for lack of room may use the room, but only until it fits."""
        if overdue.refused_after is None or overdue in self.running:
            return
        earlier = [sequence for sequence in self.running if sequence.arrival <= overdue.refused_after]
        if self._fits(overdue, self.cache.offer(overdue), earlier):
            while self.running != earlier and not self._fits(
                overdue, self.cache.offer(overdue), self.running
            ):
                self.pause(self.running[-1])

    def _add_prompts(self, sizes: dict[Sequence, int], load: Load, oldest: Sequence) -> Load:
        prompts = [sequence for sequence in self.running if not sequence.streaming]
        if len(self.running) < self._limits.slots:
            prompts += self.waiting
        overdue = oldest if self._passes >= MOST_PASSES else None
        prompts.sort(key=lambda sequence: (sequence is not overdue, _rank(sequence)))

        first, refusals = None, 0
        for sequence in prompts:
            whole = self._limits.whole_prompts
            if self._chunk_size(0, load) < (sequence.length if whole else 1) and (sizes or not whole):
                break
            computes, end = sequence, sequence.length
            if sequence not in self.running:
                if refusals >= _MOST_REFUSALS or len(self.running) == self._limits.slots:
                    continue
                offer = self.cache.offer(sequence)
                sequence.expected_cached = offer.length
                if leader := self.cache.leader_of(offer):
                    computes, end = leader, offer.promised
                elif not self._admit(sequence, offer):
                    refusals += 1
                    continue
            start = computes.computed
            size = (
                end
                if whole
                else min(self._chunk_size(start, load), min(end, self._next_stop(computes)) - start)
            )
            if size > 0 and computes not in sizes:
                sizes[computes] = size
                load = load.with_prompt(start, size)
                first = first or sequence
        if first:
            self._passes = 0 if first is oldest else self._passes + 1
        return load

    def _chunk_size(self, start: int, load: Load) -> int:
        in_time = self._cost.prompt_tokens_within(self._limits.step_seconds - self._cost.seconds(load), start)
        allowed = max(in_time, SMALLEST_CHUNK - load.prompt_tokens)
        return int(min(allowed, self._limits.max_batch - load.streams - load.prompt_tokens))

    def _next_stop(self, sequence: Sequence) -> int:
        # Logits depend a little on a batch's shape. A repeat of this request will compute only its last
        # token, so where the same reply is expected, compute that token on its own now too.
        alone = sequence.repeatable and sequence.pending > 1 and not self.cache.memory.needs_checkpoints
        return min(self.cache.next_stop(sequence), sequence.length - alone)

    def _admit(self, sequence: Sequence, offer: Offer) -> bool:
        if not self._fits(sequence, offer, self.running):
            if sequence.refused_after is None:
                sequence.refused_after = max(sequence.arrival, self.running[-1].arrival)
            return False
        sequence.refused_after = None
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_arrival)
        self.cache.start(sequence, offer)
        return True

    def _fits(self, sequence: Sequence, offer: Offer, beside: list[Sequence]) -> bool:
        return self.cache.fits(beside, (sequence, offer), spare=_HEADROOM * len(beside))

    def _work(self, sequence: Sequence, size: int) -> Work:
        start, end = sequence.computed, sequence.computed + size
        tokens, is_last = sequence.tokens[start:end], end == sequence.length
        return Work(
            sequence, Chunk(self.cache.id_of(sequence), start, tokens, is_last, sequence.prompt_length)
        )


def _rank(sequence: Sequence) -> tuple[int, int]:
    left = sequence.length - (sequence.computed or sequence.expected_cached)
    return left // _SIMILAR_LENGTH, sequence.arrival
