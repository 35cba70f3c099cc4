"""Shapes that an answer can be held to. They apply once the reasoning has ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from killcord.values.checks import json_object, not_list, not_text, refusal, refuse
from killcord.values.tools import MAX_SCHEMA_SIZE

MAX_OPTIONS = 10_000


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


def read_output(given: object) -> Output | None:
    """A checked copy. Whether it can be enforced shows when the request is prepared."""
    if given is None or isinstance(given, JsonObject):
        return given
    if isinstance(given, JsonSchema):
        return JsonSchema(json_object(given.schema, "output.schema", MAX_SCHEMA_SIZE))
    if isinstance(given, Regex):
        return Regex(*_checked_texts([given.pattern], "output.pattern"))
    if isinstance(given, OneOf):
        refuse("output.choices", not_list(given.choices, MAX_OPTIONS) or (not given.choices and "is empty"))
        return OneOf(_checked_texts(given.choices, "output.choices"))
    raise refusal("output", "must be a JsonSchema, JsonObject, Regex or OneOf")


def _checked_texts(texts: Sequence[str], place: str) -> tuple[str, ...]:
    for text in texts:
        refuse(place, not_text(text))
    size = sum(map(len, texts))
    refuse(place, size > MAX_SCHEMA_SIZE and f"has {size} characters; the limit is {MAX_SCHEMA_SIZE}")
    return tuple(map(str.__str__, texts))  # A grammar's process knows no subclass, such as an enum.
