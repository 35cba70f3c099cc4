"""Decides what each step computes: admit, budget, fill.

A step advances all streams. `Admission` says whose prompts come next, and `Budget` how many of their tokens
fit. A step with no prompt may have drafts or fillers instead.
"""

from collections import abc
from dataclasses import dataclass, field

from killcord.backend.protocol import BackendInfo, Chunk, DraftTraits, Inquiry, Proposal
from killcord.cache.blocks import Disk
from killcord.cache.operations import Operation
from killcord.cache.prefixes import PrefixCache
from killcord.drafting.costs import Streams
from killcord.drafting.drafter import Drafter, Drafts
from killcord.scheduling import tuning
from killcord.scheduling.admission import Admission
from killcord.scheduling.budget import Budget
from killcord.scheduling.cost import Load
from killcord.scheduling.decode_steps import Padding, Shortlisting
from killcord.values.sequence import Sequence
from killcord.values.settings import Settings
from killcord.values.status import DraftSource


@dataclass(slots=True)
class Plan:
    """One step, as data: carry out `operations` on the memory, have any `inquiries` answered, and then
    compute `chunks` as one batch."""

    operations: list[Operation] = field(default_factory=list)
    work: dict[Sequence, Chunk] = field(default_factory=dict)
    fillers: list[Chunk] | None = None  # None if it could have had none. Their outputs go unread.
    load: Load = field(default_factory=Load)  # without drafts and fillers
    expected_seconds: float = 0
    drafts: Drafts | None = None
    inquiries: dict[Sequence, Inquiry] = field(default_factory=dict)
    shortlists: bool = False
    streams_wait: bool = False  # they get the next step to themselves
    is_long: bool = False  # one prompt has the largest batch to itself

    @property
    def chunks(self) -> list[Chunk]:
        return [*self.work.values(), *(self.fillers or ())]

    @property
    def has_drafts(self) -> bool:
        return bool(self.drafts and self.drafts.lengths)


class Scheduler:
    def __init__(self, model: BackendInfo, settings: Settings, disk: Disk | None = None) -> None:
        self._budget = Budget(model, settings.step_seconds)
        self.cache = PrefixCache(model, settings, self._budget.cost.prompt_seconds, disk)
        self.admission = Admission(settings.slots or model.slots, self.cache)
        self._model = model
        self._step_seconds = settings.step_seconds
        self._drafter = Drafter(model.drafts) if model.drafts and settings.drafts else None
        self._padding = Padding()
        self._shortlisting = Shortlisting(model.shortlists)

    def plan(self) -> Plan:
        plan = Plan()
        self.cache.hear_from_disk()
        self.admission.preempt()
        self._add_streams(plan)
        has_others = self.admission.waiting or len(plan.work) < len(self.admission.running)
        if has_others and (not plan.work or self._budget.allows_prompts):
            self._add_prompts(plan)
        plan.expected_seconds = self._budget.cost.seconds(plan.load)
        plan.shortlists = self._shortlisting.wanted_for([s for s, its in plan.work.items() if its.outputs])
        if plan.work and not plan.load.prompt_tokens:
            if self._drafter and self._model.drafts and not plan.shortlists:
                self._add_drafts(plan, self._drafter, self._model.drafts)
            self._add_fillers(plan)
        elif plan.work:
            self._fill_tile(plan)
        for sequence, restored in self.cache.restore():
            sequence.computed = restored
        self.cache.make_room(sum(len(chunk.tokens) for chunk in plan.chunks))
        self.cache.save_ahead()
        plan.operations = self.cache.take_operations()
        for filler in plan.fillers or ():
            self.cache.forget_later(filler.sequence_id)
        return plan

    def take_proposals(self, plan: Plan, proposals: list[Proposal], seconds: float) -> None:
        """The answers to its inquiries. Its chunks can only shrink."""
        assert self._drafter
        assert plan.drafts
        planned = list(plan.drafts.lengths)
        self._drafter.take(plan.drafts, dict(zip(plan.inquiries, proposals, strict=True)), seconds)
        for sequence in planned:
            self._write_draft(plan, plan.drafts, sequence, plan.work[sequence].mark)

    def commit(self, plan: Plan, seconds: float, sampled: abc.Mapping[Sequence, list[int]]) -> None:
        """Record that the plan was computed in `seconds`, and the tokens that it gave."""
        self._learn(plan, seconds)
        if self._drafter and plan.drafts:
            self._drafter.learn(plan.drafts, seconds, sampled)
        for sequence, chunk in plan.work.items():
            tokens = sampled.get(sequence, [])
            sequence.computed += len(chunk.tokens)
            if plan.drafts and chunk.outputs > 1:
                self._check_draft(sequence, chunk, plan.drafts.guesses[sequence].source, tokens)
            if chunk.mark is not None:
                self.cache.forget_later(chunk.mark)
            self.cache.advance(sequence)
            if tokens:
                sequence.sample(tokens)

    def _check_draft(self, sequence: Sequence, chunk: Chunk, source: DraftSource, tokens: list[int]) -> None:
        # The last token stays pending even if it was drafted, since its logits are yet to be used.
        drafted, right = chunk.outputs - 1, sequence.drafted_right(tokens[:-1])
        self.cache.counts.update(
            {"drafted_tokens": drafted, "accepted_tokens": right}
            | {f"{source}_drafted": drafted, f"{source}_accepted": right}
        )
        if right < drafted:  # After a rewind the next step computes the right ones again, beside its own.
            sequence.computed = sequence.length + right if chunk.mark is None else chunk.start
            self.cache.take_back(sequence, chunk.mark)

    def commit_late(self, sequence: Sequence, tokens: list[int]) -> None:
        """Tokens that a grammar settled only after their step."""
        sequence.sample(tokens)

    def remove(self, sequence: Sequence, *, keep: bool = True) -> None:
        if sequence.state == "prefill" and sequence.pending and sequence.computed > sequence.cached:
            self._budget.waste(sequence.cached, sequence.computed - sequence.cached)
        self.admission.remove(sequence, keep=keep)
        if self._drafter:
            self._drafter.remember(sequence)

    def gives_way(self, plan: Plan, elapsed: float, newcomer: Sequence) -> bool:
        """Whether a step under way is to be interrupted for a prompt that would have gone before it."""
        rank, is_far_from_done = self.admission.rank, plan.expected_seconds - elapsed > self._step_seconds
        may_go = plan.is_long and is_far_from_done and self.admission.has_free_slot
        if gives_way := may_go and rank(newcomer) < min(map(rank, plan.work)):
            self._budget.interrupted()
        return gives_way

    def _add_streams(self, plan: Plan) -> None:
        """One has no token pending while it waits for its grammar, and several once that has forced some or a
        draft was rewound."""
        streams = [s for s in self.admission.running if s.state == "decode" and s.pending]
        forced = [stream.computed for stream in streams if stream.pending > 1]
        most = 1
        if forced:
            is_seeded = any(stream.seeded for stream in streams)
            room = tuning.SMALLEST_BATCH // 2 if is_seeded else self._budget.room_for_forced(max(forced))
            most = max(1, room // len(forced))
        for stream in streams:
            plan.work[stream] = self._chunk(stream, min(stream.pending, most))
        chunks = plan.work.values()
        plan.load = Load(sum(len(c.tokens) for c in chunks), sum(c.start * len(c.tokens) for c in chunks))

    def _add_prompts(self, plan: Plan) -> None:
        budget = self._budget
        alone = all(sequence.state == "prefill" and sequence.pending for sequence in self.admission.running)
        for sequence, wanted, is_shortest in self.admission.turns(
            long_ones_too=not plan.work or budget.allows_long_prompts
        ):
            is_first = not plan.load.prompt_tokens
            if is_first and plan.work and self._better_apart(plan.work, sequence):
                plan.work, plan.load, plan.streams_wait = {}, Load(), True
            size = budget.room(plan.load, sequence.computed, wanted)
            if self._model.embedding and size < wanted:  # An embedding cannot be computed in chunks.
                size = wanted if is_first else 0
            elif is_first and alone and is_shortest and budget.allows_long_steps and size < wanted:
                size, plan.is_long = min(wanted, self._model.max_batch), True
            if size:
                is_followed = bool(self._drafter and self._drafter.is_followed(sequence))
                plan.work[sequence] = self._chunk(sequence, size)._replace(is_followed=is_followed)
                plan.load = plan.load.with_prompt(sequence.computed, size)
            if size < wanted or plan.is_long or not budget.room(plan.load, 0, 1):
                break

    def _better_apart(self, streams: abc.Iterable[Sequence], prompt: Sequence) -> bool:
        foreign = self._model.mixing_is_dear and self.cache.cells_of([*streams, prompt]) - prompt.computed
        return foreign > tuning.MOST_FOREIGN_CELLS

    def _add_drafts(self, plan: Plan, drafter: Drafter, traits: DraftTraits) -> None:
        streams = Streams(len(plan.work), sum(sequence.length for sequence in plan.work) // len(plan.work))
        ready = [s for s, chunk in plan.work.items() if chunk.outputs and s.may_draft and not s.has_draft]
        drafts = drafter.choose(ready, streams, plan.load.streams)
        if not drafts or (
            drafts.lengths and not self.cache.fits(self.admission.running, spare=drafts.lengths.total())
        ):
            return
        plan.drafts, marks = drafts, iter(traits.mark_ids)
        plan.expected_seconds *= drafts.slowdown
        for sequence, length in drafts.lengths.items():
            mark = next(marks) if drafter.needs_mark(streams, sequence.pending + length) else None
            self._write_draft(plan, drafts, sequence, mark)
        for sequence in drafts.to_propose:
            least = drafter.least_confidence(sequence, drafts.guesses[sequence].source)
            plan.inquiries[sequence] = Inquiry(
                self.cache.id_of(sequence),
                sequence.computed,
                sequence.tokens,
                drafts.lengths[sequence],
                least,
                is_patient=sequence.seeded and len(self.admission.running) == 1,
            )

    def _write_draft(self, plan: Plan, drafts: Drafts, sequence: Sequence, mark: int | None) -> None:
        guess, length = drafts.guesses[sequence], drafts.lengths[sequence]
        sequence.write_draft(guess.tokens[:length], guess.source)
        chunk = self._chunk(sequence, sequence.pending + length)
        plan.work[sequence] = chunk._replace(mark=mark) if length else chunk

    def _may_have_fillers(self, plan: Plan) -> bool:
        return bool(self._model.filler_ids) and not any(sequence.seeded for sequence in plan.work)

    def _add_fillers(self, plan: Plan) -> None:
        is_plain = not plan.has_drafts and plan.load.streams == len(plan.work)
        if is_plain and self._may_have_fillers(plan):
            ids = self._model.filler_ids[: self._padding.fillers_for(len(plan.work))]
            if not ids or self.cache.fits(self.admission.running, spare=len(ids)):
                token = next(iter(plan.work)).tokens[:1]
                plan.fillers = [Chunk(sequence_id, 0, token, 1, 1) for sequence_id in ids]

    def _fill_tile(self, plan: Plan) -> None:
        """Deep in a prompt, a batch just short of a tile takes much longer than a whole one."""
        model, lacking = self._model, self._model.tile - plan.load.tokens
        if lacking > 0 and model.mixing_is_dear and self._may_have_fillers(plan):
            depth = (plan.load.stream_depth + plan.load.prompt_depth) // plan.load.tokens
            load = plan.load.with_prompt(int(depth), lacking)
            seconds = self._budget.cost.seconds(load)
            if seconds < plan.expected_seconds and self.cache.fits(self.admission.running, spare=lacking):
                tokens = next(iter(plan.work)).tokens[:1].repeat(lacking)
                plan.fillers, plan.expected_seconds = (
                    [Chunk(model.filler_ids[0], 0, tokens, 0, lacking)],
                    seconds,
                )

    def _chunk(self, sequence: Sequence, size: int) -> Chunk:
        """It wants logits for the sequence's last token, and for each drafted one."""
        start, outputs = sequence.computed, max(0, size - sequence.pending + 1)
        tokens = sequence.with_draft(outputs)[start : start + size]
        return Chunk(self.cache.id_of(sequence), start, tokens, outputs, sequence.prompt_length)

    def _learn(self, plan: Plan, seconds: float) -> None:
        start = next((sequence.computed for sequence in plan.work if sequence.state == "prefill"), 0)
        self._budget.spend(plan.load, start, seconds, streams_waited=plan.streams_wait)
        fills_a_tile = bool(plan.fillers and plan.load.prompt_tokens)
        streams = 0 if plan.fillers is None or fills_a_tile else len(plan.work)
        self._padding.learn(streams, bool(plan.fillers), seconds)
        if not (plan.has_drafts or fills_a_tile):
            self._budget.cost.learn(plan.load, seconds)
