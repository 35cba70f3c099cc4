"""Checks of what users give. Each `not_` returns the complaint, or None."""

import json
import os
import reprlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from functools import cache
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from killcord.values.errors import InvalidRequest

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
_PLAIN: Any = (
    (str, str.__str__),
    (Integral, int),
    (Real, float),
    (os.PathLike, os.fspath),
    (Mapping, dict),
    (Iterable, list),
)


def refusal(place: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{place} {complaint}", place)


def refuse(place: str, complaint: str | bool | None) -> None:
    if complaint:
        raise refusal(place, str(complaint))


def checked(value: object, kind: Any, place: str) -> Any:
    """A plain copy, if it fits the type and its `Meta`. numpy's numbers count as Python's."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_plain), kind)
    except (msgspec.ValidationError, TypeError) as error:
        given = f", got {reprlib.repr(value)}" if isinstance(value, Real) and "got" not in str(error) else ""
        raise refusal(place, f"is not valid: {error}{given}") from None


def check_fields(instance: object) -> None:
    """Replace each `Annotated` field of a frozen dataclass by its checked copy."""
    cls: type = type(instance)
    for name, kind, default, as_they_are in _annotated(cls):
        if (value := getattr(instance, name)) is not default and type(value) not in as_they_are:
            object.__setattr__(instance, name, value := checked(value, kind, name))
            refuse(name, isinstance(value, str) and not_text(value))


def offsets(value: object, length: int, place: str) -> tuple[int, ...]:
    if isinstance(value, tuple) and not value:
        return ()
    found: tuple[int, ...] = checked(value, tuple[Annotated[int, msgspec.Meta(ge=0)], ...], place)
    refuse(place, max(found, default=0) > length and f"must be offsets from 0 to {length}")
    return found


def not_text(value: object) -> str | None:
    if not isinstance(value, str):
        return f"must be a string, not {type(value).__name__}"
    try:
        value.encode()
    except UnicodeEncodeError as error:
        return f"has half a surrogate pair at character {error.start}"
    return None


def not_list(value: object, limit: int) -> str | None:
    if not isinstance(value, list | tuple):
        return f"must be a list, not {type(value).__name__}"
    return f"has {len(value)} entries; the limit is {limit}" if len(value) > limit else None


def not_json(value: object) -> str | None:
    level, count = [value], 0
    for depth in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for item in level:
            if isinstance(item, Mapping | list | tuple):
                if depth == MAX_DEPTH:
                    return f"is nested more than {MAX_DEPTH} deep"
                if (count := count + len(item)) > MAX_VALUES:
                    return f"has more than {MAX_VALUES} values"
                if isinstance(item, Mapping) and (complaint := next(filter(None, map(not_text, item)), None)):
                    return f"has a key that {complaint}"
                inner += item.values() if isinstance(item, Mapping) else item
            elif isinstance(item, str):
                if complaint := not_text(item):
                    return f"has a string that {complaint}"
            elif not (item is None or (isinstance(item, int | float) and abs(item) <= sys.float_info.max)):
                return f"has a {type(item).__name__} that is not JSON"
        if not (level := inner):
            break
    return None


def json_object(value: object, place: str, limit: int) -> dict[str, Any]:
    """A checked copy of plain dicts and lists, at most `limit` characters long as JSON."""
    refuse(place, not_json(value) if isinstance(value, Mapping) else "must be an object")
    text = json.dumps(value, ensure_ascii=False, default=dict)
    refuse(place, len(text) > limit and f"has {len(text)} characters as JSON; the limit is {limit}")
    return dict(json.loads(text))


@cache
def _annotated(cls: type) -> list[tuple[str, Any, object, list[Any]]]:
    """msgspec takes no constraint on a union, so one on `X | None` is put on the X. A dataclass in a
    union is taken as it is."""
    found = []
    for name, hint in get_type_hints(cls, include_extras=True).items():
        if get_origin(hint) is Annotated:
            kind, meta = get_args(hint)
            is_optional = NoneType in get_args(kind)
            hint = Annotated[get_args(kind)[0], meta] | None if is_optional else hint
            found.append((name, hint, getattr(cls, name), list(filter(is_dataclass, get_args(kind)))))
    return found


def _plain(value: Any) -> object:
    # Importing numpy would treble the time that the grammars' process takes to start.
    if type(value).__module__.partition(".")[0] == "numpy":
        return value.tolist()
    for kind, plain in _PLAIN:
        if isinstance(value, kind):
            return plain(value)
    raise TypeError(f"it is a {type(value).__name__}")
