"""What is asked and what is heard, in no API's words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Api = Literal["openai", "anthropic"]


@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True, slots=True)
class Query:
    """A string is a text completion."""

    prompt: str | Sequence[ChatMessage]
    max_tokens: int
    seed: int | None = 1
    schema: Mapping[str, Any] | None = None
    # All stated, since servers differ in their defaults.
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    favoured_token: int | None = None  # gets the largest bias
    may_end: bool = False

    @property
    def has_fixed_length(self) -> bool:
        """Whether the reply is to be exactly `max_tokens` long."""
        return self.schema is None and not self.may_end

    @property
    def extensions(self) -> dict[str, Any]:
        """Fields that local servers take, and that a strict one refuses."""
        seed = {} if self.seed is None else {"seed": self.seed}
        sampling = {**seed, "top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        return sampling | ({"ignore_eos": True} if self.has_fixed_length else {})

    @property
    def characters(self) -> int:
        if isinstance(self.prompt, str):
            return len(self.prompt)
        return sum(len(message.content) for message in self.prompt)


@dataclass(frozen=True, slots=True)
class ReportedUsage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None


@dataclass(frozen=True, slots=True)
class Part:
    """One event of a stream, or a whole reply. A keep-alive has nothing in it."""

    text: str = ""
    finished: bool = False
    usage: ReportedUsage | None = None
    error: str | None = None
