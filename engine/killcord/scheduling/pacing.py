"""How long a step may be, and how its time is shared between streams and prompts.

- A step lasts about `step_seconds`. A prompt that is alone takes longer ones, which a newcomer interrupts.
- While there are streams, prompts get at most half of the time, after a burst for short or overdue ones.
- A long prompt gets only a quarter in its first second, when a client that gives up is likeliest to.
"""

from dataclasses import dataclass

from killcord.scheduling.cost import TILE, Load, StepCost
from killcord.scheduling.plan import Plan

SHORT_PROMPT = 128
SMALLEST_CHUNK = 16  # beside streams; with none it is a tile, so that a slow model keeps its prefill speed

_BURST_SECONDS = 0.5  # lets a crowd that arrives together start together
_YOUNG_SECONDS = 1.0
_YOUNG_CHARGE = 3
_CALM_SECONDS = 5.0  # of short steps after an interrupted one, so that little is ever thrown away


@dataclass(frozen=True, slots=True)
class Limits:
    slots: int
    max_batch: int
    step_seconds: float
    whole_prompts: bool = False  # an embedding cannot be computed in chunks
    interruptible: bool = False
    draft_batch: int = 0  # the most tokens in a batch with drafts
    shortlists: bool = False


class Pacer:
    def __init__(self, limits: Limits, cost: StepCost) -> None:
        self.clock = 0.0  # seconds of computing
        self.cost = cost
        self._limits = limits
        self._batches = [*range(limits.max_batch // TILE * TILE, 0, -TILE), 48, 32, 24, SMALLEST_CHUNK]
        self._prompt_lead = 0.0  # seconds that prompts have had beyond their share
        self._calm_until = 0.0

    def may_prefill(self, load: Load, pressing: bool) -> bool:
        return not load.streams or self._prompt_lead <= (_BURST_SECONDS if pressing else 0)

    @property
    def may_run_long(self) -> bool:
        return self._limits.interruptible and self.clock >= self._calm_until

    def chunk_size(self, start: int, wanted: int, load: Load) -> int:
        """How many of the wanted tokens from `start` on may join a step that has this load."""
        seconds = max(self._limits.step_seconds, 2 * self._stream_seconds(load))
        for batch in self._batches:
            size = min(wanted, batch - load.tokens)
            if size > 0 and self.cost.seconds(load.with_prompt(start, size)) <= seconds:
                return size
        floor = (SMALLEST_CHUNK if load.streams else TILE) - load.prompt_tokens
        return max(0, min(wanted, floor, self._limits.max_batch - load.tokens))

    def interrupted(self) -> None:
        self._calm_until = self.clock + _CALM_SECONDS

    def record(self, plan: Plan, seconds: float) -> None:
        """Before the plan's sequences have advanced."""
        self.clock += seconds
        if not plan.load.streams:
            self._prompt_lead = 0
        else:
            on_streams = seconds * min(1, self._stream_seconds(plan.load) / self.cost.seconds(plan.load))
            prompts = [sequence for sequence, _ in plan.work if not sequence.streaming]
            young = any(
                s.pending >= SHORT_PROMPT and self.clock - s.arrived_at < _YOUNG_SECONDS for s in prompts
            )
            charge = (seconds - on_streams) * (_YOUNG_CHARGE if young else 1)
            self._prompt_lead = max(0, self._prompt_lead + charge - on_streams)
        if not any(work.drafted for work in plan.work):
            self.cost.learn(plan.load, seconds)

    def _stream_seconds(self, load: Load) -> float:
        return self.cost.seconds(Load(load.streams, load.stream_depth)) if load.streams else 0
