"""Chooses each tensor's type and streams the tensors into a GGUF file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGUFWriter, LlamaFileType, dequantize, quantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.tensors import Rows, Tensor, byte_size
from killcord.values.observer import Progress, Report

_LARGEST_F16 = float(np.finfo(np.float16).max)
# Small tables whose rows llama.cpp adds to the activations, as it does biases.
_ADDED_TABLES = ("position_embd.weight", "token_types.weight")


def write_file(
    writer: GGUFWriter, tensors: Mapping[str, Tensor], quant: str | None, origin: HfCheckpoint, report: Report
) -> None:
    wanted = Type[quant] if quant else None
    output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    done, total = 0, sum(byte_size(tensor.shape, tensor.dtype) for tensor in tensors.values())

    def converted_chunks(name: str, tensor: Tensor, dtype: Type) -> Iterator[memoryview]:
        nonlocal done
        for rows in tensor.chunks():
            try:
                yield _converted(rows, tensor.dtype, dtype).data
            except OverflowError as error:
                raise origin.refusal(f"tensor {name!r} has values that {quant} cannot hold") from error
            done += rows.nbytes
            report(Progress("Importing the weights", done, total))

    streamed = {}
    for name, tensor in tensors.items():
        dtype = _choose_type(name, tensor, wanted, name == output)
        streamed[name] = StreamedTensor(tensor.shape, dtype, converted_chunks(name, tensor, dtype))
    largest = max(tensors.values(), key=lambda tensor: math.prod(tensor.shape))
    stream_file(writer, streamed, quant or largest.dtype.name)


def _choose_type(name: str, tensor: Tensor, wanted: Type | None, is_output: bool) -> Type:
    if len(tensor.shape) == 1 or name in _ADDED_TABLES:
        return Type.F32  # llama.cpp adds and multiplies by vectors in no other type.
    if wanted is None:
        return tensor.dtype
    block_values = GGML_QUANT_SIZES[wanted][0]
    if tensor.shape[-1] % block_values:
        return tensor.dtype
    # Error in the output matrix goes straight into the logits.
    return Type.Q8_0 if is_output and block_values > 1 else wanted


def _converted(rows: Rows, stored: Type, wanted: Type) -> NDArray[Any]:
    if stored == wanted:
        return rows
    values = dequantize(rows, stored)
    # The block quants keep their scales as F16. NaN fails the comparison too.
    if wanted not in (Type.F32, Type.BF16) and not np.abs(values).max() <= _LARGEST_F16:
        raise OverflowError
    with np.errstate(all="ignore"):  # A block of tiny values overflows the inverse of its scale, which is 0.
        return quantize(values, wanted)


class StreamedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: Type
    chunks: Iterable[bytes | memoryview]


def stream_file(writer: GGUFWriter, tensors: Mapping[str, StreamedTensor], quant: str) -> None:
    """Write the metadata that `writer` holds, then the tensors in order. `quant` labels the file."""
    writer.add_file_type(LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    for name, (shape, dtype, _) in tensors.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), byte_size(shape, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    assert writer.fout
    [file] = writer.fout
    for tensor in tensors.values():
        writer.write_padding(file, file.tell())
        file.writelines(tensor.chunks)
    writer.write_padding(file, file.tell())
