"""Functions of llama.cpp and ggml that the binding lacks."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


@cache
def _library_of(name: str) -> ctypes.CDLL:
    """Windows does not look for a function in the libraries that another depends on."""
    ggml = (load_shared_library(part, llama_cpp.llama_cpp._base_path) for part in ("ggml-base", "ggml"))
    library: ctypes.CDLL = next(it for it in chain([llama_cpp.llama_cpp._lib], ggml) if hasattr(it, name))
    return library


def call(name: str, result: Any, *arguments: Any) -> Any:
    function = _library_of(name)[name]
    function.restype = result
    return function(*arguments)


@contextmanager
def gguf_header(path: Path) -> Iterator[c_void_p]:
    """Null if the file cannot be read."""
    header = c_void_p(call("gguf_init_from_file", c_void_p, bytes(path), _GgufParams(True, None)))
    try:
        yield header
    finally:
        call("gguf_free", None, header)


def tensor_sizes(path: Path) -> dict[str, int]:
    with gguf_header(path) as header:
        indices = map(c_int64, range(call("gguf_get_n_tensors", c_int64, header) if header else 0))
        return {
            call("gguf_get_tensor_name", c_char_p, header, at).decode(errors="replace"): call(
                "gguf_get_tensor_size", c_size_t, header, at
            )
            for at in indices
        }
