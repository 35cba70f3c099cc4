"""Decides what each step computes.

- A step advances all streams. Prompts fill the rest of its time, or else drafts may.
- Where streams and prompts would slow each other down in one batch, they take turns instead.
- Short prompts go first, but the oldest is passed over only a few times in a row.
- A sequence takes a slot only when its prompt's turn comes, so long prompts cannot sit on them all.
- A prompt whose prefix another is computing waits for that, and gives it its turn.
- The tokens of the running sequences always fit the pool. When they outgrow it the youngest is paused.
"""

from bisect import insort
from collections import abc
from itertools import count
from operator import attrgetter

from killcord.backend.protocol import Chunk
from killcord.cache.matching import Offer
from killcord.cache.prefixes import PrefixCache
from killcord.scheduling.cost import Load, StepCost
from killcord.scheduling.pacing import SHORT_PROMPT, Limits, Pacer
from killcord.scheduling.plan import Plan, Work
from killcord.scheduling.riders import Riders
from killcord.scheduling.shortlisting import Shortlisting
from killcord.values.sequence import Sequence

MOST_PASSES = 3
_HEADROOM = 32  # cells for each running sequence, so that admitting one does not at once pause another
_MOST_REFUSALS = 16  # in one step, so that a long queue before a full pool does not slow the streams
# In a mixed batch, CPU attention takes every token past the cells of all. Beyond this many cells that
# the prompt does not share, that costs more than a second pass through the weights.
MOST_FOREIGN_CELLS = 1024

_arrival = attrgetter("arrival")


class Scheduler:
    def __init__(self, limits: Limits, cache: PrefixCache, cost: StepCost) -> None:
        self.running: list[Sequence] = []  # both oldest first
        self.waiting: list[Sequence] = []
        self.cache = cache
        self._limits = limits
        self._pacer = Pacer(limits, cost)
        self._riders = Riders(limits, lambda cells: cache.fits(self.running, spare=cells))
        self._shortlisting = Shortlisting(limits.shortlists)
        self._arrivals = count()
        self._passes = 0

    def submit(self, sequence: Sequence) -> None:
        sequence.arrival, sequence.arrived_at = next(self._arrivals), self._pacer.clock
        self._enqueue(sequence)

    def gives_way(self, plan: Plan, elapsed: float, newcomer: Sequence) -> bool:
        """Whether a step under way is to be interrupted for a prompt that would have gone before it."""
        worth_it = plan.is_long and plan.expected_seconds - elapsed > self._limits.step_seconds
        if (
            not worth_it
            or len(self.running) == self._limits.slots
            or _rank(newcomer) > _rank(plan.work[0].sequence)
        ):
            return False
        self._pacer.interrupted()
        return True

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

        oldest = min([*self.waiting[:1], *self._prompts()], key=_arrival, default=None)
        if oldest and self._passes >= MOST_PASSES:
            self._clear_way_for(oldest)

        streams = [sequence for sequence in self.running if sequence.streaming and sequence.pending]
        sizes, load = self._pacer.stream_sizes(streams)
        self._pacer.begin_step(streams, oldest, self._left_now, not all(s.pending for s in self.running))
        if oldest:
            load = self._add_prompts(sizes, load, oldest)
        seconds = self._pacer.cost.seconds(load)
        is_long = self._pacer.may_run_long and len(sizes) == 1 and seconds > self._limits.step_seconds
        shortlists = self._shortlisting.wanted_for([s for s, size in sizes.items() if size == s.pending])
        guesses = {} if load.prompt_tokens or shortlists else self._riders.guesses(streams)
        drafts = self._riders.drafts(guesses, load.streams, seconds)
        plain = load.tokens + drafts.total() == load.streams == len(streams)
        fillers = self._riders.fillers(streams) if plain else None
        self.cache.make_room(load.tokens + drafts.total() + len(fillers or ()))
        for sequence, size in drafts.items():
            sequence.draft(guesses[sequence], size)
        work = [self._work(sequence, size, drafts[sequence]) for sequence, size in sizes.items()]
        operations = self.cache.take_operations()
        for filler in fillers or ():
            self.cache.forget_later(filler.sequence_id)
        return Plan(operations, work, load, seconds, guesses, is_long, shortlists, fillers)

    def commit(self, plan: Plan, seconds: float, sampled: abc.Mapping[Sequence, list[int]]) -> None:
        """Record that the plan was computed in `seconds`, and the tokens that it gave."""
        self._riders.learn(plan, seconds)
        self._pacer.record(plan, seconds)
        for work in plan.work:
            sequence, tokens = work.sequence, sampled.get(work.sequence, [])
            # The last token stays pending even if it was drafted, since its logits are yet to be used.
            wrong = work.drafted and work.drafted - sequence.drafted_right(tokens[:-1][: work.drafted])
            self.cache.advance(sequence, len(work.chunk.tokens) - wrong, discarded=wrong)
            if tokens:
                sequence.append(tokens, plan.guesses.get(sequence))
            if work.drafted:
                self.cache.counts.update(drafted_tokens=work.drafted, accepted_tokens=work.drafted - wrong)

    def _prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.pending and not sequence.streaming]

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_arrival)
        self.cache.enter(sequence)
        self._renew_offer(sequence)

    def _renew_offer(self, waiting: Sequence) -> Offer:
        offer = self.cache.offer(waiting)
        waiting.expected_cached = offer.length
        return offer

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
        prompts = self._prompts()
        if len(self.running) < self._limits.slots:
            prompts += self.waiting
        overdue = oldest if self._passes >= MOST_PASSES else None
        prompts.sort(key=lambda sequence: (sequence is not overdue, _rank(sequence)))

        first, refusals = None, 0
        for sequence in prompts:
            least = sequence.length if self._limits.whole_prompts else 1
            if sizes and self._pacer.chunk_size(0, least, load) < least:
                break
            if not self._pacer.may_prefill(sequence is overdue or _left(sequence) < SHORT_PROMPT):
                continue
            computes, end = sequence, sequence.length
            if sequence not in self.running:
                if refusals >= _MOST_REFUSALS or len(self.running) == self._limits.slots:
                    continue
                offer = self._renew_offer(sequence)
                if leader := self.cache.leader_of(offer):
                    computes, end = leader, offer.promised
                elif not self._admit(sequence, offer):
                    refusals += 1
                    continue
            start = computes.computed
            size = wanted = min(end, self._next_stop(computes)) - start
            if size <= 0 or computes in sizes:
                continue
            if load.streams and not first and self._better_apart(sizes, computes):
                self._pacer.set_streams_aside(load)
                sizes.clear()
                load = Load()
            if not sizes and self._pacer.may_run_long and sequence is min(prompts, key=_rank):
                size = min(size, self._limits.max_batch)
            elif not self._limits.whole_prompts:
                size = self._pacer.chunk_size(start, size, load)
            if size > 0:
                sizes[computes] = size
                load = load.with_prompt(start, size)
                first = first or sequence
                if size < wanted:
                    break  # The crumbs that are left would only let another long prompt take a slot.
        if first:
            self._passes = 0 if first is oldest else self._passes + 1
        return load

    def _left_now(self, sequence: Sequence) -> int:
        if sequence not in self.running:
            self._renew_offer(sequence)
        return _left(sequence)

    def _better_apart(self, streams: abc.Iterable[Sequence], prompt: Sequence) -> bool:
        if not self._limits.takes_turns:
            return False
        return self.cache.cells_of([*streams, prompt]) - prompt.computed > MOST_FOREIGN_CELLS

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

    def _work(self, sequence: Sequence, size: int, drafted: int) -> Work:
        start, end = sequence.computed, sequence.computed + size
        tokens, outputs = (
            sequence.with_draft(drafted)[start : end + drafted],
            (end == sequence.length) + drafted,
        )
        return Work(
            sequence, Chunk(self.cache.id_of(sequence), start, tokens, outputs, sequence.prompt_length)
        )


def _left(sequence: Sequence) -> int:
    return sequence.length - (sequence.computed or sequence.expected_cached)


def _rank(sequence: Sequence) -> tuple[int, int]:
    """Prompts of about the same length keep their order of arrival."""
    return _left(sequence) // SHORT_PROMPT, sequence.arrival
