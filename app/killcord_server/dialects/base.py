"""What the HTTP layer needs from a dialect, and the reading of JSON that all dialects share."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec

from killcord import Event, InvalidRequest, Request, Result

# Fields that we know but cannot honour, each with the values that ask for nothing.
Unsupported = dict[str, Sequence[object]]

_Body = TypeVar("_Body")
_PLACE = re.compile(r"at `\$\.([^`]+)`$|missing required field `([^`]+)`$")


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


class Encoder(Protocol):
    """Made for one request, so that no formatting state can leak into another."""

    def events(self, events: Sequence[tuple[int, Event]]) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def end(self) -> bytes: ...

    def error(self, failure: Failure) -> bytes: ...

    def whole(self, results: Sequence[Result]) -> object: ...


@dataclass(frozen=True, slots=True)
class Call:
    requests: Sequence[Request]
    streamed: bool
    encoder: Callable[[Stamp], Encoder]


def read_body(data: bytes, shape: type[_Body], unsupported: Unsupported) -> _Body:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"the body is not a JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise InvalidRequest("the body's JSON is nested too deeply") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() & unsupported.keys():
        if fields[name] not in unsupported[name]:
            raise InvalidRequest(f"{name} is not supported", name)
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        place = _PLACE.search(str(error))
        raise InvalidRequest(str(error), place and (place[1] or place[2])) from None


def sse(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"
