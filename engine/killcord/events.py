"""What a reply is made of, and the whole that it folds into."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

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
        """The prompt counts once, however many choices there are."""
        usages = [choice.finished.usage for choice in self.choices]
        return Usage(usages[0].prompt_tokens, sum(usage.completion_tokens for usage in usages))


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
