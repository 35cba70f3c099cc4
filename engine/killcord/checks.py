"""Checks of single values, shared by requests and settings. Each returns the complaint, or None."""

import math
import reprlib
from numbers import Integral, Real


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


def _not_within(value: object, kind: type, noun: str, low: float, high: float) -> str | None:
    # Written so that NaN, which compares false with everything, is refused too.
    if isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high:  # type: ignore[operator]
        return None
    if high < math.inf:
        noun += f" from {low} to {high}"
    elif low > -math.inf:
        noun += f" of at least {low}"
    return f"must be {noun}, not {reprlib.repr(value)}"
