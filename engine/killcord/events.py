"""What a reply is made of, and the whole that it folds into."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

CacheMatch = Literal["cold", "whole", "extended", "diverged", "evicted"]
FinishCause = Literal["end_of_turn", "stop_string", "max_tokens", "context_full", "default_cap", "repetition"]


@dataclass(frozen=True, slots=True)
class Logprob:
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

    @classmethod
    def of(cls, finishes: Iterable["Finished"]) -> "Usage":
        """In all. A request's prompt counts once, however many choices it has."""
        finishes = list(finishes)
        firsts = [finished.usage for finished in finishes if finished.choice == 0]
        completion = sum(finished.usage.completion_tokens for finished in finishes)
        return cls(sum(u.prompt_tokens for u in firsts), completion, sum(u.cached_tokens for u in firsts))


@dataclass(frozen=True, slots=True)
class CacheReport:
    """Why no more of a prompt was reused: at `token`, in `message`, it left what the cache had."""

    match: CacheMatch
    token: int
    message: int | None


@dataclass(frozen=True, slots=True)
class Text:
    """More of the answer: whole characters, and never part of a stop string."""

    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()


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
    def reason(self) -> Literal["stop", "length"]:
        return "stop" if self.cause in ("end_of_turn", "stop_string") else "length"


Event = Text | Finished


@dataclass(frozen=True, slots=True)
class Choice:
    """One whole answer."""

    text: str
    logprobs: tuple[Logprob, ...]
    finished: Finished


@dataclass(frozen=True, slots=True)
class Result:
    """A whole reply: one choice for each of the request's `n`."""

    id: str
    choices: tuple[Choice, ...]

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def usage(self) -> Usage:
        return Usage.of(choice.finished for choice in self.choices)

    @property
    def cache(self) -> CacheReport:
        return self.choices[0].finished.cache


def merged(events: Iterable[Event]) -> Iterator[Event]:
    """Join neighbouring deltas of one choice, so that a reader who lags catches up in one go."""
    for _, neighbours in groupby(events, type):
        run = list(neighbours)
        texts = [event for event in run if isinstance(event, Text)]
        if len(texts) > 1:
            logprobs = tuple(logprob for event in texts for logprob in event.logprobs)
            yield Text(texts[0].choice, "".join(event.text for event in texts), logprobs)
        else:
            yield from run


def fold(events: Iterable[Event]) -> Choice:
    """All the events of one finished choice, as a whole."""
    *deltas, finished = merged(events)
    assert isinstance(finished, Finished)
    text = next((event for event in deltas if isinstance(event, Text)), Text(finished.choice, ""))
    return Choice(text.text, text.logprobs, finished)
