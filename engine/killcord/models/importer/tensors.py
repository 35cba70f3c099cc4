"""Tensors that are read a few rows at a time, so that memory stays small and a stop is quick."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.source import wrong_file
from killcord.values.errors import ModelError

# numpy has no BF16, so rows travel as bytes.
Rows = NDArray[np.uint8]

_CHUNK_BYTES = 4 << 20
_FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. With `rotary_size`, each head's rows are put in llama.cpp's order."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: GGMLQuantizationType
    rotary_size: int | None = None

    def chunks(self) -> Iterator[Rows]:
        row_count = self.shape[0]
        row_bytes = byte_size(self.shape[1:], self.dtype)
        group = self.rotary_size or 1
        step = max(1, _CHUNK_BYTES // (row_bytes * group)) * group
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, row_count, step):
                rows = np.empty((min(step, row_count - start), row_bytes), np.uint8)
                if file.readinto(rows.data) != rows.nbytes:
                    raise ModelError(f"{self.path} changed during the import. Try again.")
                yield _interleave_halves(rows, group) if self.rotary_size else rows


@dataclass(frozen=True)
class ComputedTensor:
    values: NDArray[np.float32]
    dtype = GGMLQuantizationType.F32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def chunks(self) -> Iterator[Rows]:
        yield self.values.view(np.uint8)


Tensor = StoredTensor | ComputedTensor


def byte_size(shape: tuple[int, ...], dtype: GGMLQuantizationType) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[dtype]
    return math.prod(shape) // block_values * block_bytes


def _interleave_halves(rows: Rows, head_size: int) -> Rows:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    first, second = np.split(rows.reshape(-1, head_size, rows.shape[1]), 2, axis=1)
    return np.stack([first, second], axis=2).reshape(rows.shape)


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_headers(checkpoint: HfCheckpoint, ignores: Callable[[str], bool]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in checkpoint.fetch_weights():
        data_start, entries = _read_header(path)
        for name, entry in entries.items():
            if ignores(name):
                continue
            if entry.dtype not in _FLOAT_TYPES:
                raise checkpoint.refusal(f"tensor {name!r} is {entry.dtype}, not {', '.join(_FLOAT_TYPES)}")
            if name in tensors:
                raise checkpoint.refusal(f"tensor {name!r} is in two files")
            offset = data_start + entry.data_offsets[0]
            tensors[name] = StoredTensor(path, offset, entry.shape, GGMLQuantizationType[entry.dtype])
    return tensors


def _read_header(path: Path) -> tuple[int, dict[str, _HeaderEntry]]:
    with path.open("rb") as file:
        try:
            # The library checks the header against the file, but cannot hand BF16 data to numpy.
            names = safe_open(path, "numpy").keys()  # type: ignore[no-untyped-call]
        except SafetensorError as error:
            raise wrong_file(path, "is cut off or damaged. Delete it and download it again.") from error
        header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
        return file.tell(), {name: msgspec.convert(header[name], _HeaderEntry) for name in names}
