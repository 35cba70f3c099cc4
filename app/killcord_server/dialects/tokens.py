"""The bodies of POST /tokenize and /detokenize, as llama-server has them."""

from collections.abc import Mapping, Sequence

import msgspec

from killcord_server.dialects.base import read_body
from killcord_server.dialects.encoding import LazyList


class Tokenize(msgspec.Struct):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    model: str | None = None


class Detokenize(msgspec.Struct):
    tokens: list[int]
    model: str | None = None


def read_tokenize(data: bytes) -> Tokenize:
    return read_body(data, Tokenize, {})


def read_detokenize(data: bytes) -> Detokenize:
    return read_body(data, Detokenize, {})


def reply(ids: Sequence[int], pieces: Mapping[int, bytes] | None = None) -> object:
    if pieces is None:
        return {"tokens": LazyList(int, ids, at_once=4096)}
    return {"tokens": LazyList(lambda token: _with_piece(token, pieces[token]), ids, at_once=512)}


def _with_piece(token: int, piece: bytes) -> object:
    """A piece that is not whole characters is given as its bytes."""
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
