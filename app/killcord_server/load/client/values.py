"""What is asked and what is heard, in no API's words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True, slots=True)
class Ask:
    """A string is a text completion. Without a schema, the reply is to be exactly `max_tokens` long."""

    prompt: str | Sequence[Message]
    max_tokens: int
    seed: int = 1
    schema: Mapping[str, Any] | None = None
    # All stated, since servers differ in their defaults.
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05

    @property
    def characters(self) -> int:
        if isinstance(self.prompt, str):
            return len(self.prompt)
        return sum(len(message.content) for message in self.prompt)


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None


@dataclass(frozen=True, slots=True)
class Part:
    """One event of a stream, or a whole reply. A keep-alive has nothing in it."""

    text: str = ""
    finished: bool = False
    usage: Usage | None = None
