"""Functions of llama.cpp and ggml that the binding lacks."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_int64, c_void_p
from pathlib import Path
from typing import Any

import llama_cpp


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def call(name: str, result: Any, *arguments: Any) -> Any:
    function = llama_cpp.llama_cpp._lib[name]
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


def has_tensor(path: Path, name: str) -> bool:
    with gguf_header(path) as header:
        return bool(header) and call("gguf_find_tensor", c_int64, header, name.encode()) >= 0
