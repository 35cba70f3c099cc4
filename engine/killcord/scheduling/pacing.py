"""How long a step may be, and how its time is shared between streams and prompts.

- A step lasts about `step_seconds`. A prompt that is alone takes longer ones, which a newcomer interrupts.
- While there are streams, prompts get half of the time, after a burst for short or overdue ones.
- A long prompt gets only a quarter in its first second, when a client that gives up is likeliest to,
  and three quarters once its client has shown that it waits.
- Requests that arrive together, with little left to compute, start together: the first streams do not
  yet hold the others back.
"""

from collections import abc
from dataclasses import dataclass

from killcord.scheduling.cost import TILE, Load, StepCost
from killcord.scheduling.plan import Plan
from killcord.values.sequence import Sequence

SHORT_PROMPT = 128
# Beside streams, where no batch fits the time: a slow model is to keep some of its prefill speed.
SLOW_CHUNK = 16

_BURST_SECONDS = 0.5
_YOUNG_SECONDS = 1.0
_PATIENT_SECONDS = 3.0
_GATHERING_STEPS = 8
_CALM_SECONDS = 5.0  # of short steps after an interrupted one, so that little is ever thrown away


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    max_batch: int
    step_seconds: float
    whole_prompts: bool = False  # an embedding cannot be computed in chunks
    interruptible: bool = False
    draft_batch: int = 0  # the most tokens in a batch with drafts
    takes_turns: bool = False  # a mixed batch can cost more than its streams and prompts apart
    shortlists: bool = False
    filler_ids: abc.Sequence[int] = ()


class Pacer:
    def __init__(self, limits: Limits, cost: StepCost) -> None:
        self.clock = 0.0  # seconds of computing
        self.cost = cost
        self._limits = limits
        self._batches = [*range(limits.max_batch // TILE * TILE, 0, -TILE), 48, 32, 24, 16, 12, 8]
        self._prompt_lead = 0.0  # seconds that prompts have had beyond their share
        self._calm_until = 0.0
        self._has_streams = False
        self._gathering = False  # no stream is under way yet
        self._seconds_aside = 0.0  # of the streams that wait for this step
        self._streams_turn = False

    def stream_sizes(self, streams: list[Sequence]) -> tuple[dict[Sequence, int], Load]:
        """More than one token is pending where a grammar has forced some. They keep to a step's time too."""

        def up_to(most: int) -> tuple[dict[Sequence, int], Load]:
            sizes = {sequence: min(sequence.pending, most) for sequence in streams}
            return sizes, Load(sum(sizes.values()), sum(s.computed * size for s, size in sizes.items()))

        sizes, load = up_to(self._limits.max_batch // max(1, len(streams)))
        if load.tokens > len(streams) + SLOW_CHUNK:
            seconds = max(self._limits.step_seconds, 2 * self.cost.seconds(up_to(1)[1]))
            while load.tokens > len(streams) + SLOW_CHUNK and self.cost.seconds(load) > seconds:
                sizes, load = up_to(max(sizes.values()) * 3 // 4)
        return sizes, load

    def begin_step(
        self,
        streams: list[Sequence],
        oldest_prompt: Sequence | None,
        left_of: abc.Callable[[Sequence], int],
        sitting_out: bool,
    ) -> None:
        self._has_streams = bool(streams) or sitting_out
        self._streams_turn, self._seconds_aside = bool(streams and self._seconds_aside), 0
        self._gathering = not streams or (
            oldest_prompt is not None
            and all(self._came_together(stream, oldest_prompt) for stream in streams)
            and left_of(oldest_prompt) <= _GATHERING_STEPS * TILE
        )

    def set_streams_aside(self, load: Load) -> None:
        """They get the next step to themselves, and the two together last as long as one would have."""
        self._seconds_aside = self._stream_seconds(load)

    def may_prefill(self, pressing: bool) -> bool:
        within_share = self._gathering or self._prompt_lead <= (_BURST_SECONDS if pressing else 0)
        return within_share and not self._streams_turn

    @property
    def may_run_long(self) -> bool:
        return self._limits.interruptible and not self._has_streams and self.clock >= self._calm_until

    def chunk_size(self, start: int, wanted: int, load: Load) -> int:
        """How many of the wanted tokens from `start` on may join a step that has this load."""
        on_streams = self._stream_seconds(load) + self._seconds_aside
        seconds = max(self._limits.step_seconds, 2 * on_streams) - self._seconds_aside
        for batch in self._batches:
            size = min(wanted, batch - load.tokens)
            if self._gathering and batch < TILE:
                break
            if size > 0 and self.cost.seconds(load.with_prompt(start, size)) <= seconds:
                return size
        floor = max(SLOW_CHUNK - load.prompt_tokens, TILE - load.tokens if self._gathering else 0)
        return min(wanted, floor, self._limits.max_batch - load.tokens)

    def interrupted(self) -> None:
        self._calm_until = self.clock + _CALM_SECONDS

    def record(self, plan: Plan, seconds: float) -> None:
        """Before the plan's sequences have advanced."""
        self.clock += seconds
        if self._gathering:
            self._prompt_lead = 0
        else:
            on_streams = seconds * min(1, self._stream_seconds(plan.load) / self.cost.seconds(plan.load))
            prices = (self._price(sequence) for sequence, _ in plan.work if not sequence.streaming)
            charge = (seconds - on_streams) * max(prices, default=1)
            self._prompt_lead = max(0, self._prompt_lead + charge - on_streams)
        if not any(work.drafted for work in plan.work):
            self.cost.learn(plan.load, seconds)

    def _came_together(self, stream: Sequence, prompt: Sequence) -> bool:
        just_begun = stream.generated <= _GATHERING_STEPS
        return just_begun and abs(stream.arrived_at - prompt.arrived_at) <= self._limits.step_seconds

    def _price(self, prompt: Sequence) -> float:
        """The seconds that streams get for each one that is spent on this prompt."""
        age = self.clock - prompt.arrived_at
        if age < _YOUNG_SECONDS and prompt.pending >= SHORT_PROMPT:
            return 3
        return 1 if age < _PATIENT_SECONDS else 1 / 3

    def _stream_seconds(self, load: Load) -> float:
        return self.cost.seconds(Load(load.streams, load.stream_depth)) if load.streams else 0
