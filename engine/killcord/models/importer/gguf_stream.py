"""Writes a GGUF file whose tensors come a piece at a time."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from killcord.models.importer.tensors import byte_size


class StreamedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: GGMLQuantizationType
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
