"""The bodies of POST /tokenize and /detokenize, as llama-server has them."""

import msgspec

from killcord_server.dialects.base import read_body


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


def with_piece(token: int, piece: bytes) -> object:
    """A piece that is not whole characters is given as its bytes."""
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
