"""Random tensors, streamed into a GGUF file."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType, quantize
from gguf import GGMLQuantizationType as Type

from killcord.models.importer.tensors import byte_size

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
        for left in range(self.rows * self.columns // _BLOCK_VALUES, 0, -_CHUNK_BLOCKS):
            picks = random.integers(_STOCK_BLOCKS, size=min(left, _CHUNK_BLOCKS))
            yield stock.take(picks, axis=0).tobytes()


@dataclass(frozen=True)
class Uniform:
    """A small tensor that llama.cpp takes only as F32, with values between `low` and `high`."""

    shape: tuple[int, ...]
    low: float
    high: float

    def chunks(self, random: np.random.Generator, stored: Type) -> Iterator[bytes]:
        yield random.uniform(self.low, self.high, self.shape).astype(np.float32).tobytes()


Tensors = Mapping[str, Matrix | Uniform]


def write_tensors(writer: GGUFWriter, tensors: Tensors, quant: str, seed: int) -> None:
    types = {name: Type[quant] if isinstance(it, Matrix) else Type.F32 for name, it in tensors.items()}
    writer.add_file_type(LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        size = byte_size(tensor.shape, types[name])
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    assert writer.fout
    [file] = writer.fout
    random = np.random.default_rng(seed)
    for name, tensor in tensors.items():
        writer.write_padding(file, file.tell())
        file.writelines(tensor.chunks(random, types[name]))
    writer.write_padding(file, file.tell())
