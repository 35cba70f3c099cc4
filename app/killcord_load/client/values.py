"""What is asked and what is heard, in no API's words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from killcord_load.client.address import Address

Api = Literal["openai", "anthropic"]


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
    def extensions(self) -> dict[str, Any]:
        """Fields that local servers take, and that a strict one refuses."""
        sampling = {"seed": self.seed, "top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        return sampling | ({"ignore_eos": True} if self.schema is None else {})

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
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """A POST, or without a body a GET. Only `share` of the body is sent."""

    address: Address
    path: str
    headers: Sequence[tuple[str, str]] = field(repr=False)
    body: bytes = b""
    share: float = 1.0

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"

    @property
    def target(self) -> str:
        return self.address.root + self.path

    @property
    def upload(self) -> bytes:
        return self.body[: int(len(self.body) * self.share)]

    @property
    def whole(self) -> bool:
        return self.share == 1


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: Sequence[tuple[bytes, bytes]]
