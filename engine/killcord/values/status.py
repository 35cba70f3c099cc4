"""What an engine tells about itself."""

from dataclasses import dataclass
from typing import Literal

from killcord.values.memory_plan import MemoryPlan
from killcord.values.requests import Sampling

Phase = Literal["waiting", "paused", "prefill", "decode"]
Outcome = Literal["finished", "cancelled", "failed"]
DraftSource = Literal["context", "history", "prediction", "mtp", "model"]


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What was loaded, and what was chosen where the settings left a choice."""

    model: str
    description: str
    format: str  # how it writes calls and reasoning
    slots: int
    queue: int
    ctx: int
    kv_tokens: int
    default_max_tokens: int
    vocabulary: int
    dimensions: int | None  # of its vectors, if it is an embedding model
    checkpoint_bytes: int  # 0 for a model that needs no checkpoints
    cache_bytes: int  # the RAM for checkpoints and for what leaves the pool, together
    sampling: Sampling
    opening_tokens: tuple[int, ...]  # that the model expects before a text, such as BOS or CLS
    closing_tokens: tuple[int, ...]  # and after it
    plan: MemoryPlan | None = None  # None for a scripted model


@dataclass(frozen=True, slots=True)
class LiveRequest:
    """One choice of a request that holds a slot or waits for one."""

    id: str
    choice: int
    phase: Phase
    prompt_tokens: int
    computed_tokens: int
    generated_tokens: int
    age_seconds: float


@dataclass(frozen=True, slots=True)
class Span:
    """One choice's time in a slot, by `time.monotonic`. One that a pause has ended has no `outcome`."""

    id: str
    slot: int
    started_at: float
    first_token_at: float | None
    cancelled_at: float | None
    ended_at: float | None
    outcome: Outcome | None
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


@dataclass(frozen=True, slots=True)
class Totals:
    """Counts since the engine opened. They only ever rise, and no load figure is derived from them."""

    started: int
    finished: int
    cancelled: int
    failed: int
    steps: int
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    ram_tokens: int  # of the cached, those restored from RAM
    disk_tokens: int
    abandoned_tokens: int  # in steps that were still running when their request was cancelled
    drafted_tokens: int
    accepted_tokens: int  # of the drafted
    # Those two for each `DraftSource`.
    context_drafted: int
    context_accepted: int
    history_drafted: int
    history_accepted: int
    prediction_drafted: int
    prediction_accepted: int
    mtp_drafted: int
    mtp_accepted: int
    model_drafted: int
    model_accepted: int
    pauses: int
    checkpoints_made: int
    checkpoints_evicted: int
    checkpoints_restored: int
    full_recomputations: int


@dataclass(frozen=True, slots=True)
class CacheStatus:
    """Of the pool, running sequences hold `running_tokens`, and finished ones `cached_tokens` more."""

    running_tokens: int
    cached_tokens: int
    entries: int
    checkpoints: int
    checkpoint_bytes: int
    ram_bytes: int  # of what has been copied out of the pool
    disk_bytes: int


@dataclass(frozen=True, slots=True)
class Status:
    """`problem` says why the engine cannot serve, and is None while it can."""

    requests: tuple[LiveRequest, ...]
    cache: CacheStatus
    totals: Totals
    most_steps_after_cancel: int  # of any one request, with the step that was running
    problem: str | None

    @property
    def running(self) -> int:
        return sum(request.phase in ("prefill", "decode") for request in self.requests)

    @property
    def waiting(self) -> int:
        return len(self.requests) - self.running

    @property
    def healthy(self) -> bool:
        return self.problem is None
