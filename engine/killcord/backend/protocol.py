"""The contract between the engine and a model. tests/test_backend_contract.py holds backends to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from killcord.values.memory_plan import MemoryPlan
from killcord.values.observer import Report
from killcord.values.sequence import Tokens
from killcord.values.settings import Settings
from killcord.values.status import DraftSource

Logits = NDArray[np.float32]
After = Literal["nothing", "marker", "text"]

SHORTLIST = 128  # above the top-k that any common model recommends
CROWD = 9  # streams: from this many on, shortlists pay and drafts do not
MOST_FILLERS = 3
LONGEST_PROPOSAL = 15


@dataclass(frozen=True, slots=True)
class Marker:
    """A token that stands for a fixed string. Only a `visible` one shows in the model's output."""

    text: str
    token: int
    visible: bool = False
    strips_left: bool = False
    strips_right: bool = False


class Tokenizer(Protocol):
    """Safe to use from any thread."""

    size: int
    markers: Sequence[Marker]
    end_tokens: Collection[int]
    added_bos: int | None  # the token that every prompt must begin with, if any
    bos_text: str
    eos_text: str
    stretch: int | None  # characters to take at once, if not the usual number

    def encode(self, text: str, after: After) -> list[int]:
        """Plain text, with no invisible marker recognised. Some tokenizers add a space, by `after`."""

    def piece(self, token: int) -> bytes:
        """What the token adds to the output: not always whole characters, and nothing if it is invisible."""

    def wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the model expects before and after a plain text."""


@dataclass(frozen=True, slots=True)
class Embedding:
    """An embedding model takes each input whole, between these tokens, and `step` gives its vector."""

    dimensions: int
    before: Sequence[int]
    after: Sequence[int]


@dataclass(frozen=True, slots=True)
class DraftTraits:
    """How a model takes wrong guesses back, and what guesses cost until that has been timed."""

    batch: int  # the most tokens in a step with drafts
    exponent: float  # a step's time grows about as its tokens to this power
    cell_cost: float = 0  # and by this share of one token's time, for each cell that a token attends to
    rollback: int | None = None  # the most that `cut` takes off a chunk that had a step to itself, if limited
    mark_ids: Sequence[int] = ()  # beyond `sequence_ids`, for chunks that `cut` cannot take back
    proposer: DraftSource | None = None  # what `propose` asks
    proposer_cost: float = 0  # of one token, in steps


@dataclass(frozen=True, slots=True)
class BackendInfo:
    name: str
    description: str
    trained_ctx: int
    kv_tokens: int
    max_batch: int
    slots: int
    sequence_ids: int
    can_fork: bool
    interruptible: bool  # a step can be given up half-way, and leaves no trace
    drafts: DraftTraits | None
    needs_checkpoints: bool  # it has state that cannot be rolled back: recurrent, or a sliding window
    window: int  # the tokens that its window layers see, or 0
    spare_bytes: int  # of the machine's memory, with the model loaded
    chat_template: str | None
    guessed_token_seconds: float  # what a prompt token costs, until steps have been timed
    plan: MemoryPlan | None = None
    state_bytes: int = 0  # of one checkpoint
    can_export: bool = False  # its memory can be copied out and back
    tile: int = 1  # in smaller batches, attention takes a slower way
    embedding: Embedding | None = None
    mixing_is_dear: bool = False  # in a batch of unequal chunks, every token passes the cells of all
    shortlists: bool = False  # `shortlist` may be used
    filler_ids: Sequence[int] = ()  # none, or MOST_FILLERS beyond `sequence_ids`, to round batches up with
    # The model's own temperature, top_k, top_p, min_p and repeat_penalty, within a request's ranges,
    # and repeat_window: how many of the latest tokens are penalised, or -1 for all.
    sampling: Mapping[str, float] = field(default_factory=dict)
    suppressed_tokens: Sequence[int] = ()  # never to be sampled


class Chunk(NamedTuple):
    """Tokens to append to a sequence, which holds exactly `start` of them so far."""

    sequence_id: int
    start: int
    tokens: Tokens
    outputs: int  # how many of the last tokens want logits
    prompt_length: int  # lets a scripted model tell its own words from the prompt
    mark: int | None = None  # an empty one of the `mark_ids`, to keep the state from before this chunk
    is_followed: bool = False  # the proposer computes it too, and not only once it is asked


class Inquiry(NamedTuple):
    """Asks for up to `most` tokens after these, of which the sequence holds the first `start`."""

    sequence_id: int
    start: int
    tokens: Tokens
    most: int
    least_probability: float  # of a token after which more are wanted
    is_patient: bool = False  # the proposer catches up however far it is behind


class Proposal(NamedTuple):
    """It has no tokens while the proposer is far behind. Each inquiry brings that nearer."""

    tokens: list[int]
    probabilities: list[float]
    reached: int | None  # how many of the sequence's tokens the proposer has taken in; None if it cannot
    caught_up: bool = False  # which took time


class Rows(NamedTuple):
    """A row of logits for each output. They are of the `tokens` at the same places, or else of all."""

    logits: Logits
    tokens: Tokens | None = None

    def between(self, start: int, end: int) -> "Rows":
        return Rows(self.logits[start:end], None if self.tokens is None else self.tokens[start:end])


class StepInterrupted(Exception):
    """The step was given up. Its sequences are as before it, unless the model needs checkpoints."""


class NotRestored(RuntimeError):
    """The backend refuses what was to be put back into its memory."""


class Backend(Protocol):
    """Used by the worker thread alone, but for `tokenizer` and `set_interrupt`."""

    @property
    def info(self) -> BackendInfo: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    def step(self, chunks: Sequence[Chunk]) -> Logits:
        """Compute one batch, with at most one chunk for each sequence.

        Returns a row for each of the chunks' outputs: the logits of the token after it. The caller may
        overwrite the rows, and they last until the next step.
        """

    def shortlist(self, chunks: Sequence[Chunk]) -> Rows:
        """As `step`, for at most one output a chunk, but with only the `SHORTLIST` largest logits of each,
        in no order. Changing between the two is slow."""

    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]:
        """Only for a model with a `proposer`. It changes nothing that a step depends on."""

    def fork(self, source: int, target: int, length: int, state: bytes | None) -> None:
        """Let the empty `target` share the first `length` cells of `source`.

        On a model that needs checkpoints, `state` is what `save` gave at that length. Without it the
        target only keeps the cells for later forks, and cannot be stepped.
        """

    def save(self, sequence_id: int) -> bytes:
        """What cannot be rolled back of a sequence. Where forks are impossible, that is all of it."""

    def restore(self, sequence_id: int, state: bytes) -> None:
        """Put what `save` gave into a sequence that has the cells which that did not include."""

    def export_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        """A copy of these cells, without any state. The sequence must be one that only keeps cells."""

    def import_cells(self, sequence_id: int, cells: bytes, end: int) -> None:
        """Append those up to `end` to a sequence that ends where they start. All must fit for a moment."""

    def identity(self) -> bytes:
        """Equal only for backends that can take each other's cells and states. It may read files."""

    def cut(self, sequence_id: int, length: int) -> None:
        """Drop the end of a sequence's last chunk, before any other step. See `DraftTraits.rollback`."""

    def rewind(self, sequence_id: int, length: int, mark: int) -> None:
        """Go back to `length`, where the last chunk began. Used or not, a mark must then be forgotten."""

    def forget(self, sequence_id: int) -> None:
        """Empty a sequence, whatever state it is in."""

    def clear(self) -> None:
        """Empty every sequence, and whatever a failed step has left elsewhere."""

    def set_interrupt(self, interrupt: bool) -> None:
        """While set, a step may end early with `StepInterrupted`."""

    def close(self) -> None: ...


@runtime_checkable
class Loader(Protocol):
    """What `open_engine` takes in place of a model's name."""

    def load(self, settings: Settings, report: Report) -> Backend: ...
