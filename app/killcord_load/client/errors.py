"""How a request can go wrong, and how to read a server that may send anything."""

from typing import Any, TypeVar

import msgspec

from killcord import KillcordError

_LONGEST_QUOTE = 200
_Shape = TypeVar("_Shape")


class RequestFailed(KillcordError):
    """The answer could not be read, or is one of the cases below. Failures are counted by `cause`."""

    cause = "bad answer"


class Unreachable(RequestFailed):
    """No connection could be made."""

    cause = "unreachable"


class CutShort(RequestFailed):
    """The connection or the reply ended too soon."""

    cause = "cut short"


class ErrorReported(RequestFailed):
    """The server sent an error after a status of 200."""

    cause = "error event"


class TimedOut(RequestFailed):
    cause = "timeout"


class HttpError(RequestFailed):
    """The answer's HTTP status was not 200."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {quoted(message)}".removesuffix(": "))
        self.status = status
        self.cause = f"HTTP {status}"


def quoted(text: str) -> str:
    """A server's words as one short line that cannot steer a terminal."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text[:_LONGEST_QUOTE])
    return " ".join(printable.split())


def read_json(data: bytes, shape: type[_Shape]) -> _Shape:
    try:
        # Some servers pass on a model's broken UTF-8 as it is.
        return msgspec.json.decode(data.decode(errors="replace"), type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestFailed(f"the answer is not the JSON expected: {quoted(str(error))}") from None


def error_message(data: bytes) -> str:
    """Both APIs keep it in the same place."""
    try:
        return str(read_json(data, dict[str, Any])["error"]["message"])
    except (RequestFailed, TypeError, KeyError):
        return data.decode(errors="replace")
