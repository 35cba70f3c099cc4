"""Tokens that nobody asked for, and that ride along with the streams: drafts, or else fillers."""

from collections import Counter
from collections.abc import Callable

from killcord.backend.protocol import Chunk
from killcord.drafting.drafts import MOST_DRAFTING, Drafter
from killcord.drafting.lookup import Guess
from killcord.scheduling.pacing import Limits
from killcord.scheduling.padding import Padder
from killcord.scheduling.plan import Plan
from killcord.values.sequence import Sequence

_DRAFT_SLOWDOWN = 4  # what drafts may always do to a step's time, since a slow model gains the most by them


class Riders:
    def __init__(self, limits: Limits, has_room_for: Callable[[int], bool]) -> None:
        self._limits = limits
        self._has_room_for = has_room_for
        self._drafter = Drafter()
        self._padder = Padder()

    def guesses(self, streams: list[Sequence]) -> dict[Sequence, Guess]:
        if len(streams) > MOST_DRAFTING or not self._limits.draft_batch:
            return {}
        return {sequence: guess for sequence in streams if (guess := sequence.guess())}

    def drafts(self, guesses: dict[Sequence, Guess], tokens: int, seconds: float) -> Counter[Sequence]:
        """How many for each, in a step that is so many tokens and seconds long without them."""
        if not guesses:
            return Counter()
        slowest = max(_DRAFT_SLOWDOWN, self._limits.step_seconds / seconds)
        drafts = self._drafter.choose(guesses, tokens, self._limits.draft_batch, slowest)
        return drafts if drafts and self._has_room_for(drafts.total()) else Counter()

    def fillers(self, streams: list[Sequence]) -> list[Chunk] | None:
        if not self._limits.filler_ids or any(sequence.seeded for sequence in streams):
            return None
        ids = self._limits.filler_ids[: self._padder.fillers_for(len(streams))]
        if ids and not self._has_room_for(len(ids)):
            return None
        return [Chunk(sequence_id, 0, streams[0].tokens[:1], 1, 1) for sequence_id in ids]

    def learn(self, plan: Plan, seconds: float) -> None:
        if plan.guesses:
            drafted = sum(work.drafted for work in plan.work)
            self._drafter.learn(plan.load.streams, drafted, seconds / plan.expected_seconds)
        self._padder.learn(0 if plan.fillers is None else len(plan.work), bool(plan.fillers), seconds)
