"""What the HTTP layer needs from a dialect, and the reading of JSON that all dialects share."""

import codecs
import math
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec

from killcord import Event, InvalidRequest, Request, Result, Sampling


class ClientNames(dict[str, str]):
    """The library refuses a request by its own names. A client is told the ones that it wrote.

    A place in the library's request, such as `tools[0].parameters` -> that place in the client's.
    """

    @contextmanager
    def in_refusals(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequest as error:
            if error.field is None:
                raise
            name, message = self._name_of(error.field), str(error)
            if message.startswith(error.field):
                message = name + message.removeprefix(error.field)
            raise type(error)(message, name) from None

    def _name_of(self, place: str) -> str:
        """The longest known start of the place is replaced."""
        ends = [step.start() for step in re.finditer(r"[.\[]|$", place)]
        known = next((place[:end] for end in reversed(ends) if place[:end] in self), None)
        return place if known is None else self[known] + place.removeprefix(known)


JSON = dict[str, Any]
# Fields that we know but cannot honour, each with the values that ask for nothing.
Unsupported = dict[str, Sequence[object]]

_Shape = TypeVar("_Shape")
_COMPLAINT = re.compile(
    r"(.*?(?:missing required field `([^`]+)`)?)(?: - at (?:`key` in )?`\$([^`]*)`)?", re.S
)


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    code: str
    message: str
    field: str | None = None


@dataclass(frozen=True, slots=True)
class Stamp:
    """What a reply says about itself."""

    id: str
    model: str
    created: int
    prompt_tokens: int
    sampling: Sampling


class Encoder(Protocol):
    """Made for one request, so that no formatting state can leak into another."""

    def events(self, events: Sequence[tuple[int, Event]]) -> Iterator[bytes]: ...

    def keep_alive(self) -> Iterator[bytes]: ...

    def end(self) -> Iterator[bytes]: ...

    def error(self, failure: Failure) -> Iterator[bytes]: ...

    def whole(self, results: Sequence[Result]) -> object: ...


@dataclass(frozen=True, slots=True)
class Call:
    """Give `requests` to the engine inside `with call.names.in_refusals()`: it can refuse them too."""

    requests: Sequence[Request]
    streamed: bool
    encoder: Callable[[Stamp], Encoder]
    model: str | None
    names: ClientNames


class Dialect(Protocol):
    def read(self, data: bytes) -> Call: ...


def read_body(data: bytes, shape: type[_Shape], unsupported: Unsupported) -> _Shape:
    return read_as(read_fields(data, unsupported), shape, "")


def decode_object(data: bytes | str) -> JSON:
    """msgspec takes microseconds for some floats, and no other thread runs until it calls back."""
    return msgspec.json.Decoder(JSON, float_hook=_finite).decode(data)


def _finite(spelling: str) -> float:
    if math.isinf(number := float(spelling)):
        raise msgspec.DecodeError("a number is out of range")
    return number


def read_fields(data: bytes, unsupported: Unsupported) -> JSON:
    try:
        fields = decode_object(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"the body is not a JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise InvalidRequest("the body's JSON is nested too deeply") from None
    for name, harmless in unsupported.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise refusal(name, "is not supported")
    return fields


def read_as(value: object, shape: type[_Shape], place: str) -> _Shape:
    """The part of a body that is at `place`. A field that is null counts as left out."""
    if isinstance(value, dict):
        value = {name: field for name, field in value.items() if field is not None}
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        parts = _COMPLAINT.fullmatch(str(error))
        assert parts
        complaint, missing, path = parts.groups("")
        place = f"{place}{path}.{missing}".strip(".")
        raise refusal(place, "is missing" if missing else f"is not valid: {complaint}") from None


def refusal(place: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{place} {complaint}", place)


def unsupported_type(place: str, kind: object) -> InvalidRequest:
    return refusal(place, f"has type {reprlib.repr(kind)}, which is not supported")
