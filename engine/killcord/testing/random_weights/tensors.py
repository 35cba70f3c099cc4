"""Random tensors, streamed into a GGUF file."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter, quantize

from killcord.models.importer.tensor_writer import StreamedTensor, stream_file

QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q4_0")

_BLOCK_VALUES = 32
_STOCK_BLOCKS = 4096
_CHUNK_BLOCKS = 32768


@dataclass(frozen=True)
class Matrix:
    """Stored in the file's quant. A product with it is about `gain` times as large as its input."""

    rows: int
    columns: int
    gain: float = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    def chunks(self, random: np.random.Generator, stored: Type) -> Iterator[bytes]:
        # Quantizing billions of values takes minutes; picking from a stock of blocks takes seconds.
        values = random.standard_normal((_STOCK_BLOCKS, _BLOCK_VALUES), np.float32)
        stock = quantize(values * (self.gain / math.sqrt(self.columns)), stored)
        for left in range(math.prod(self.shape) // _BLOCK_VALUES, 0, -_CHUNK_BLOCKS):
            picks = random.integers(_STOCK_BLOCKS, size=min(left, _CHUNK_BLOCKS))
            yield stock.take(picks, axis=0).tobytes()


@dataclass(frozen=True)
class Experts(Matrix):
    count: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.rows, self.columns


@dataclass(frozen=True)
class NearIdentity(Matrix):
    """A product with it is the first `rows` values of its input, plus a random mix of the rest."""

    def chunks(self, random: np.random.Generator, stored: Type) -> Iterator[bytes]:
        rest = self.columns - self.rows
        mix = random.standard_normal((self.rows, rest), np.float32) * (self.gain / math.sqrt(rest))
        yield quantize(np.hstack([np.eye(self.rows, dtype=np.float32), mix]), stored).tobytes()


@dataclass(frozen=True)
class Codebook(Matrix):
    """The same random rows whatever the seed, moved down by `shift`, so that two tensors can share them."""

    shift: int = 0

    def chunks(self, random: np.random.Generator, stored: Type) -> Iterator[bytes]:
        rows = np.random.default_rng(self.rows).standard_normal(self.shape, np.float32)
        rows *= self.gain / np.linalg.norm(rows, axis=1, keepdims=True)
        yield quantize(np.roll(rows, self.shift, axis=0), stored).tobytes()


@dataclass(frozen=True)
class Uniform:
    """A small tensor that llama.cpp takes only as F32, with values between `low` and `high`."""

    shape: tuple[int, ...]
    low: float
    high: float

    def chunks(self, random: np.random.Generator, stored: Type) -> Iterator[bytes]:
        yield random.uniform(self.low, self.high, self.shape).astype(np.float32).tobytes()


Tensors = Mapping[str, Matrix | Uniform]


def write_tensors(
    writer: GGUFWriter, tensors: Tensors, quant: str, seed: int, left_out: Container[str] = ()
) -> None:
    """What is `left_out` is drawn all the same, so that the other tensors keep their values."""
    random = np.random.default_rng(seed)
    streamed = {}
    unwritten: list[Iterator[bytes]] = []
    for name, tensor in tensors.items():
        dtype = Type[quant] if isinstance(tensor, Matrix) else Type.F32
        chunks = tensor.chunks(random, dtype)
        if name in left_out:
            unwritten.append(chunks)
        else:
            streamed[name] = StreamedTensor(tensor.shape, dtype, _after(unwritten, chunks))
            unwritten = []
    stream_file(writer, streamed, quant)


def _after(unwritten: Iterable[Iterator[bytes]], chunks: Iterator[bytes]) -> Iterator[bytes]:
    for _ in chain.from_iterable(unwritten):
        pass
    yield from chunks
