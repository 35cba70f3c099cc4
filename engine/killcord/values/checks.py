"""Checks of single values, shared by requests and settings. Each `not_` returns the complaint, or None."""

import json
import math
import reprlib
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from killcord.values.errors import InvalidRequest

MAX_DEPTH = 64
MAX_VALUES = 1_000_000


def refusal(place: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{place} {complaint}", place)


def refuse(place: str, complaint: str | bool | None) -> None:
    if complaint:
        raise refusal(place, str(complaint))


def not_integer(value: object, low: float = -math.inf, high: float = math.inf) -> str | None:
    return _not_within(value, Integral, "an integer", low, high)


def not_number(value: object, low: float, high: float = math.inf) -> str | None:
    return _not_within(value, Real, "a number", low, high)


def not_text(value: object) -> str | None:
    if not isinstance(value, str):
        return f"must be a string, not {type(value).__name__}"
    try:
        value.encode()
    except UnicodeEncodeError as error:
        return f"has half a surrogate pair at character {error.start}"
    return None


def not_offsets(value: object, length: int) -> str | None:
    if not isinstance(value, list | tuple):
        return "must be a list of offsets"
    return next((f"each {complaint}" for at in value if (complaint := not_integer(at, 0, length))), None)


def not_flag(value: object) -> str | None:
    return None if isinstance(value, bool) else f"must be true or false, not {reprlib.repr(value)}"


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


def _not_within(value: object, kind: type, noun: str, low: float, high: float) -> str | None:
    # Written so that NaN, which compares false with everything, is refused too.
    if isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high:  # type: ignore[operator]
        return None
    if high < math.inf:
        noun += f" from {low} to {high}"
    elif low > -math.inf:
        noun += f" of at least {low}"
    return f"must be {noun}, not {reprlib.repr(value)}"
