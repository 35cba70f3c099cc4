"""What passes between the engine and a grammar's process."""

import pickle
import struct
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from killcord.grammar.lark import Unenforceable

HEADER = struct.Struct("I")  # the length of the pickle that follows

_Result = TypeVar("_Result")


class Pieces(NamedTuple):
    """What each token adds to a reply. One that adds nothing is in no grammar."""

    texts: Sequence[bytes]
    end_tokens: Sequence[int]


class Allowance(NamedTuple):
    """CPU time for one answer, and memory for the process's life. Beyond either it ends."""

    seconds: float
    bytes: int


class OverAllowance(Unenforceable):
    """The process ran out of its allowance, or ended without an answer."""


class Compile(NamedTuple):
    """Answered with None."""

    constraint: bytes  # pickled
    relaxation: int


class Begin(NamedTuple):
    """Starts a choice afresh, past this text. Answered with whether the text fits."""

    choice: int
    text: bytes


class Take(NamedTuple):
    """Answered with `Taken` if the token fits, and else with `Refused`."""

    choice: int
    token: int
    is_first: bool
    looks_ahead: bool


class Force(NamedTuple):
    """Answered with `Taken`. With `if_certain` it stops where a longer token could stand instead."""

    choice: int
    tokens: Sequence[int]
    if_certain: bool


class Taken(NamedTuple):
    tokens: int
    complete: bool  # nothing can follow
    certain: bytes = b""  # the start of whatever follows


class Refused(NamedTuple):
    allowed: bytes  # a bit for each token
    certain: bytes


Question = Compile | Begin | Take | Force
# Yields questions and is sent their answers. `Unenforceable` is thrown into it if there is none.
Asking = Generator[Question, Any, _Result]


def framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data
