"""Chooses each tensor's type and streams the tensors into a GGUF file."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGUFWriter, LlamaFileType, dequantize, quantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from killcord.models.importer.checkpoint import Checkpoint
from killcord.models.importer.tensors import Rows, Tensor, byte_size
from killcord.progress import Progress, Report

_LARGEST_F16 = float(np.finfo(np.float16).max)


def write_file(
    writer: GGUFWriter, tensors: Mapping[str, Tensor], quant: str | None, origin: Checkpoint, report: Report
) -> None:
    wanted = Type[quant] if quant else None
    output = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    types = {name: _choose_type(tensor, wanted, name == output) for name, tensor in tensors.items()}
    _write_head(writer, tensors, types, quant)

    assert writer.fout
    [file] = writer.fout
    done, total = 0, sum(byte_size(tensor.shape, tensor.dtype) for tensor in tensors.values())
    for name, tensor in tensors.items():
        writer.write_padding(file, file.tell())
        for rows in tensor.chunks():
            try:
                file.write(_converted(rows, tensor.dtype, types[name]).data)
            except OverflowError as error:
                raise origin.refusal(f"tensor {name!r} has values that {quant} cannot hold") from error
            done += rows.nbytes
            report(Progress("Importing the weights", done, total))
    writer.write_padding(file, file.tell())


def _choose_type(tensor: Tensor, wanted: Type | None, is_output: bool) -> Type:
    if len(tensor.shape) == 1:
        return Type.F32  # llama.cpp adds and multiplies by vectors in no other type.
    if wanted is None:
        return tensor.dtype
    block_values = GGML_QUANT_SIZES[wanted][0]
    if tensor.shape[-1] % block_values:
        return tensor.dtype
    # Error in the output matrix goes straight into the logits.
    return Type.Q8_0 if is_output and block_values > 1 else wanted


def _write_head(
    writer: GGUFWriter, tensors: Mapping[str, Tensor], types: Mapping[str, Type], quant: str | None
) -> None:
    main_type = quant or max(tensors.values(), key=lambda tensor: math.prod(tensor.shape)).dtype.name
    writer.add_file_type(LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        size = byte_size(tensor.shape, types[name])
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _converted(rows: Rows, stored: Type, wanted: Type) -> NDArray[Any]:
    if stored == wanted:
        return rows
    values = dequantize(rows, stored)
    # The block quants keep their scales as F16. NaN fails the comparison too.
    if wanted not in (Type.F32, Type.BF16) and not np.abs(values).max() <= _LARGEST_F16:
        raise OverflowError
    with np.errstate(all="ignore"):  # A block of tiny values overflows the inverse of its scale, which is 0.
        return quantize(values, wanted)
