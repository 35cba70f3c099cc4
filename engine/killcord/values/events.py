"""What a reply is made of, and the whole that it folds into."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from killcord.values.tools import ToolCall

CacheMatch = Literal["cold", "whole", "extended", "diverged", "evicted"]
Tier = Literal["pool", "ram", "disk"]
FinishCause = Literal[
    "end_of_turn",
    "tool_calls",
    "stop_string",
    "max_tokens",
    "context_full",
    "default_cap",
    "repetition",
    "malformed_call",
    "grammar_limit",
]


# A reply can hold millions, and the garbage collector would stop every thread to visit them.
class Logprob(msgspec.Struct, frozen=True, gc=False):
    """A token's log-probability under the model, before any bias, penalty or temperature."""

    token: int
    piece: bytes
    logprob: float
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0  # of the prompt's, those that were not computed
    reasoning_tokens: int = 0  # of the completion's
    # Of the tokens that were drafted from the request's `prediction`.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    @classmethod
    def of(cls, finishes: Iterable["Finished"]) -> "Usage":
        """In all. A request's prompt counts once, however many choices it has."""
        finishes = list(finishes)
        firsts = [finished.usage for finished in finishes if finished.choice == 0]
        return cls(
            sum(usage.prompt_tokens for usage in firsts),
            sum(finished.usage.completion_tokens for finished in finishes),
            sum(usage.cached_tokens for usage in firsts),
            sum(finished.usage.reasoning_tokens for finished in finishes),
            sum(finished.usage.accepted_prediction_tokens for finished in finishes),
            sum(finished.usage.rejected_prediction_tokens for finished in finishes),
        )


@dataclass(frozen=True, slots=True)
class CacheReport:
    """Why no more of a prompt was reused: at `token`, in `message`, it left what the cache had."""

    match: CacheMatch
    token: int
    message: int | None
    tier: Tier | None = field(default=None, compare=False)  # the slowest that served a part of it


@dataclass(frozen=True, slots=True)
class Text:
    """More of the answer: whole characters, and never part of a stop string."""

    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the model's thinking, without its markers."""

    choice: int
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStarted:
    """`index` counts the choice's calls. Its arguments follow. Any other event ends the call."""

    choice: int
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ToolArguments:
    """More of the JSON object of a call's arguments, whatever form the model wrote them in."""

    choice: int
    index: int
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallFinished:
    """Never comes for a call that was cut short or is malformed. No call follows such a one."""

    choice: int
    index: int
    call: ToolCall


@dataclass(frozen=True, slots=True)
class Finished:
    """The last event of a choice. `tokens` are all that it generated, the one that ended it too."""

    choice: int
    cause: FinishCause
    tokens: tuple[int, ...]
    usage: Usage
    cache: CacheReport
    stop_string: str | None = None

    @property
    def reason(self) -> Literal["stop", "tool_calls", "length"]:
        if self.cause == "tool_calls":
            return "tool_calls"
        return "stop" if self.cause in ("end_of_turn", "stop_string") else "length"


Event = Text | Reasoning | ToolCallStarted | ToolArguments | ToolCallFinished | Finished


@dataclass(frozen=True, slots=True)
class Choice:
    """One whole answer: its events in order, with neighbouring deltas joined."""

    events: tuple[Event, ...]

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def logprobs(self) -> tuple[Logprob, ...]:
        return tuple(
            logprob for event in self.events if isinstance(event, Text) for logprob in event.logprobs
        )

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(event.call for event in self.events if isinstance(event, ToolCallFinished))

    @property
    def finished(self) -> Finished:
        last = self.events[-1]
        assert isinstance(last, Finished)
        return last


@dataclass(frozen=True, slots=True)
class Result:
    """A whole reply: one choice for each of the request's `n`."""

    id: str
    choices: tuple[Choice, ...]

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def usage(self) -> Usage:
        return Usage.of(choice.finished for choice in self.choices)

    @property
    def cache(self) -> CacheReport:
        return self.choices[0].finished.cache


@dataclass(frozen=True, slots=True)
class Embeddings:
    """A row of length 1 for each input, in their order."""

    vectors: NDArray[np.float32]
    prompt_tokens: int


def merged(events: Iterable[Event]) -> Iterator[Event]:
    """Join neighbouring deltas of one choice, so that a reader who lags catches up in one go."""
    for _, neighbours in groupby(events, type):
        run = list(neighbours)
        deltas = [event for event in run if isinstance(event, Text | Reasoning | ToolArguments)]
        if len(deltas) < 2:
            yield from run
            continue
        joined = replace(deltas[0], text="".join(delta.text for delta in deltas))
        if isinstance(joined, Text):
            texts = (delta for delta in deltas if isinstance(delta, Text))
            joined = replace(joined, logprobs=tuple(logprob for text in texts for logprob in text.logprobs))
        yield joined
