"""Shapes that an answer can be held to. They apply once the reasoning has ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """What cannot be enforced is refused, never relaxed."""

    schema: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class JsonObject:
    pass


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class OneOf:
    choices: Sequence[str]


Output = JsonSchema | JsonObject | Regex | OneOf
