"""JSON from a server that may send anything."""

from typing import Any, TypeVar

import msgspec

from killcord_load.client.errors import RequestFailed, quoted

_Shape = TypeVar("_Shape")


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
