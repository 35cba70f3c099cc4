"""Decides what each step computes.

- Every stream advances in every step. Prompts fill the rest of the step's time.
- Over any longer stretch, prompts get at most half of the time while there are streams.
- Short prompts go first, but the oldest is passed over only a few times in a row.
- A sequence takes a slot only when its prompt's turn comes, so long prompts cannot sit on them all.
- The tokens of the running sequences always fit the pool. When they outgrow it the youngest is paused.
"""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from killcord.backend.protocol import Chunk
from killcord.cache.ledger import Ledger
from killcord.scheduling.cost import Load, StepCost
from killcord.scheduling.plan import Plan, Work
from killcord.scheduling.sequence import Sequence

SMALLEST_CHUNK = 64  # below this, llama.cpp's CPU attention leaves its tiled path and prefill crawls
MOST_PASSES = 3
PROMPT_BURST_SECONDS = 0.5  # lets a crowd that arrives together start together
_SIMILAR_LENGTH = 128  # prompts this close in length keep their order of arrival
_HEADROOM = 32  # cells for each running sequence, so that admitting one does not at once pause another

_arrival = attrgetter("arrival")


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    max_batch: int
    step_seconds: float


class Scheduler:
    def __init__(self, limits: Limits, ledger: Ledger, cost: StepCost) -> None:
        self.running: list[Sequence] = []  # both oldest first
        self.waiting: list[Sequence] = []
        self.ledger = ledger
        self._limits = limits
        self._cost = cost
        self._arrivals = count()
        self._passes = 0
        self._prompt_lead = 0.0  # seconds that prompts have had beyond what streams have had

    def submit(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.ledger.detach(sequence)
        else:
            self.waiting.remove(sequence)

    def plan(self) -> Plan:
        while self._room(self.running) < 0:
            youngest = self.running[-1]
            self.remove(youngest)
            insort(self.waiting, youngest, key=_arrival)

        work = [self._work(sequence, 1) for sequence in self.running if sequence.streaming]
        load = Load(streams=len(work), stream_depth=sum(item.chunk.start for item in work))
        if not work:
            self._prompt_lead = 0
        if self._prompt_lead <= PROMPT_BURST_SECONDS and (self.waiting or len(work) < len(self.running)):
            load = self._add_prompts(work, load)
        return Plan(self.ledger.take_forgotten(), work, load, self._cost.seconds(load))

    def commit(self, plan: Plan, seconds: float) -> None:
        """Record that the plan was computed in `seconds`."""
        for sequence, chunk in plan.work:
            sequence.computed += len(chunk.tokens)
        if plan.load.streams:
            on_prompts = seconds * self._cost.prompt_seconds(plan.load) / plan.expected_seconds
            self._prompt_lead = max(0, self._prompt_lead + on_prompts - (seconds - on_prompts))
        self._cost.learn(plan.load, seconds)

    def _add_prompts(self, work: list[Work], load: Load) -> Load:
        prompts = [sequence for sequence in self.running if not sequence.streaming]
        if len(self.running) < self._limits.slots:
            prompts += self.waiting
        if not prompts:
            return load
        oldest = min(prompts, key=_arrival)
        overdue = oldest if self._passes >= MOST_PASSES else None
        prompts.sort(key=lambda s: (s is not overdue, s.pending // _SIMILAR_LENGTH, s.arrival))

        streams, admitting = len(work), True
        for sequence in prompts:
            size = self._chunk_size(sequence, load)
            if size <= 0:
                break
            if sequence not in self.running and not (admitting and self._admit(sequence)):
                # Newcomers must not keep taking the room that an overdue sequence is waiting for.
                elders = (other for other in self.running if other.arrival < sequence.arrival)
                admitting &= not (sequence is overdue and self._fits(sequence, list(elders)))
                continue
            work.append(self._work(sequence, size))
            load = load.with_prompt(sequence.computed, size)
        if len(work) > streams:
            self._passes = 0 if work[streams].sequence is oldest else self._passes + 1
        return load

    def _chunk_size(self, sequence: Sequence, load: Load) -> int:
        spare = self._limits.step_seconds - self._cost.seconds(load)
        in_time = self._cost.prompt_tokens_within(spare, sequence.computed)
        allowed = max(in_time, SMALLEST_CHUNK - load.prompt_tokens)
        return int(min(allowed, sequence.pending, self._limits.max_batch - load.streams - load.prompt_tokens))

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) == self._limits.slots or not self._fits(sequence, self.running):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_arrival)
        self.ledger.attach(sequence)
        return True

    def _fits(self, sequence: Sequence, beside: list[Sequence]) -> bool:
        return self._room(beside) >= sequence.length + _HEADROOM * len(beside)

    def _room(self, sequences: Iterable[Sequence]) -> int:
        return self.ledger.cells - sum(sequence.length for sequence in sequences)

    def _work(self, sequence: Sequence, size: int) -> Work:
        start, end = sequence.computed, sequence.computed + size
        sequence_id = self.ledger.id_of(sequence)
        tokens = sequence.tokens[start:end]
        return Work(
            sequence, Chunk(sequence_id, start, tokens, end == sequence.length, sequence.prompt_length)
        )
