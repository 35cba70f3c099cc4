"""A prompt, and the line of tokens that grows from it."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from killcord.values.events import CacheReport
from killcord.values.status import DraftSource, Phase

Tokens = NDArray[np.int32]
State = Phase | Literal["gone"]
Move = Literal["admit", "sample", "pause", "leave"]

TRANSITIONS: Mapping[State, Mapping[Move, State]] = {
    "waiting": {"admit": "prefill", "leave": "gone"},
    "prefill": {"sample": "decode", "pause": "paused", "leave": "gone"},
    "decode": {"sample": "decode", "pause": "paused", "leave": "gone"},
    "paused": {"admit": "prefill", "leave": "gone"},
    "gone": {},
}
NO_TOKENS: Tokens = np.frombuffer(b"", np.int32)
_LOOSE_END = 4  # last tokens of a raw prompt, which may be tokenised differently once more text follows


def common_length(first: Tokens, second: Tokens) -> int:
    if not (length := min(len(first), len(second))):
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids, and the positions among them at which later prompts are likely to part from this one."""

    tokens: Tokens
    reply_start: int
    message_starts: tuple[int, ...] = ()
    last_user_start: int = 0
    hints: tuple[int, ...] = ()
    seams: tuple[int, ...] = ()  # the ends of what a template writes between messages, such as tools

    @classmethod
    def raw(cls, tokens: Tokens, hints: Iterable[int] = ()) -> "Prompt":
        last = len(tokens) - 1
        return cls(tokens, max(0, len(tokens) - _LOOSE_END), hints=tuple(min(hint, last) for hint in hints))

    def message_at(self, token: int) -> int | None:
        """None before the first message, and in the opening of the reply."""
        index = bisect_right(self.message_starts, token) - 1
        return index if index >= 0 and token < self.reply_start else None


@dataclass(eq=False)
class Sequence:
    """Has tokens wanted (`length`) and tokens `computed`; every step works on the difference.

    Only the scheduler changes it.
    """

    prompt: Prompt
    max_new_tokens: int
    namespace: str = ""
    is_private: bool = False  # no later request can name its namespace, so nothing of it is kept
    repeatable: bool = False  # the same request is expected to get the same reply
    seeded: bool = False  # so no batch may be shaped by the clock: that changes how logits round
    shortlist_suffices: bool = False
    may_draft: bool = True
    prediction: Tokens = field(default_factory=lambda: NO_TOKENS)  # what the caller expects the reply to be

    def __post_init__(self) -> None:
        self.state: State = "waiting"
        self.arrival = 0  # its place in the order of arrival
        self.computed = 0
        self.cached = 0
        self._draft_length = 0
        self._draft_source: DraftSource | None = None
        self._predicted = (0, 0)
        self.report: CacheReport | None = None  # set, with `cached`, when it is first admitted
        self.prompt_length = self.length = len(self.prompt.tokens)
        self.token_bytes = bytearray(4 * (self.length + self.max_new_tokens))  # to search without a copy
        self._buffer = np.frombuffer(self.token_bytes, np.int32)
        self._buffer[: self.length] = self.prompt.tokens

    def admit(self, computed: int, cached: int, report: CacheReport) -> None:
        """What is `cached` beyond the `computed` is yet to be restored."""
        if self.state == "waiting":
            self.cached, self.report = cached, report
        self._move("admit")
        self.computed = computed

    def sample(self, tokens: list[int]) -> None:
        self._move("sample")
        self._predicted, self._draft_length = self.predicted(tokens), 0
        self._buffer[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)

    def pause(self) -> None:
        self._move("pause")
        self.computed = self._draft_length = 0

    def leave(self) -> None:
        self._move("leave")

    def _move(self, move: Move) -> None:
        self.state = TRANSITIONS[self.state][move]

    @property
    def has_slot(self) -> bool:
        return self.state in ("prefill", "decode")

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self.max_new_tokens - self.generated

    @property
    def has_draft(self) -> bool:
        """It stays until the next tokens are sampled, since a slow grammar may still be checking it."""
        return bool(self._draft_length)

    def write_draft(self, tokens: Tokens, source: DraftSource) -> None:
        """Guessed tokens stand past the end, until sampled ones take their place."""
        self._draft_length, self._draft_source = len(tokens), source
        self._buffer[self.length : self.length + len(tokens)] = tokens

    def with_draft(self, count: int) -> Tokens:
        return self._buffer[: self.length + count]

    def drafted_right(self, tokens: list[int]) -> int:
        """How many of these, from the first on, the draft has too."""
        draft = self._buffer[self.length : self.length + self._draft_length]
        return common_length(draft, np.array(tokens, np.int32)) if self._draft_length else 0

    def predicted(self, tokens: list[int]) -> tuple[int, int]:
        """How many drafted tokens of the prediction were right and wrong, once these are sampled too."""
        if self._draft_source != "prediction":
            return self._predicted
        right = self.drafted_right(tokens)
        return self._predicted[0] + right, self._predicted[1] + self._draft_length - right
