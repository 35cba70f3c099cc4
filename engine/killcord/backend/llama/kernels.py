"""Gives each batch the quicker of llama.cpp's two CPU kernels for quantized weights.

llama.cpp repacks such weights at load, for a kernel that is quickest for a few tokens. Its kernel for plain
weights can be half as quick again for many. It chooses by where a tensor lies, so before each
batch the tensors are pointed at the one copy or the other. Both hold the same numbers.
"""

import ctypes
import hashlib
import mmap
import platform
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np

from killcord.backend.llama.files import ModelFiles
from killcord.backend.llama.native import call, gguf_header
from killcord.models.importer.cache import cache_root

_BATCHES = (256, 128, 64, 32, 16)
_NEVER = 2**31
_WORTH_IT = 0.95
_REPEATS = 3
_MOST_ROWS = 4096  # of a tensor that is timed
_GET_TENSOR = (
    "_ZNK11llama_model10get_tensorEPKc"  # llama_model::get_tensor, which Windows builds do not export
)
_F32, _WEIGHTS = 0, 1  # ggml's numbers for that type, and for that use of a buffer


class _Tensor(ctypes.Structure):
    """`ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("operation", c_int * 18),
        ("sources", c_void_p * 12),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class _Place(NamedTuple):
    buffer: int
    data: int
    extra: int | None

    def point(self, tensor: _Tensor) -> _Tensor:
        tensor.buffer, tensor.data, tensor.extra = self
        return tensor


@dataclass(eq=False)
class _Family:
    """Tensors of one type, which are all experts or all not. Each has its repacked and its plain place."""

    tensors: list[tuple[_Tensor, _Place, _Place]] = field(default_factory=list)
    least_plain: float | None = None  # the smallest batch for the plain kernel
    is_plain: bool = False


class Kernels:
    def __init__(self, model: llama_cpp.llama_model_p, files: ModelFiles, expert_share: float) -> None:
        """`expert_share` is the share of a batch's tokens that one expert sees."""
        self._expert_share = expert_share
        self._resources = ExitStack()
        self._families = defaultdict[tuple[int, bool], _Family](_Family)
        if hasattr(llama_cpp.llama_cpp._lib, _GET_TENSOR):
            for path, descriptor in files.descriptors.items():
                self._add(list(_repacked(model, path)), descriptor)

    def choose(self, tokens: int, threads: int) -> None:
        for (_, are_experts), family in self._families.items():
            seen = tokens * (self._expert_share if are_experts else 1)
            if family.least_plain is None and seen >= min(_BATCHES):
                family.least_plain = _remembered_or_measured(family, threads)
            self._point(family, seen >= (family.least_plain or _NEVER))

    def close(self) -> None:
        for family in self._families.values():
            self._point(family, False)
        self._families.clear()
        self._resources.close()

    def _point(self, family: _Family, plain: bool) -> None:
        if plain != family.is_plain:
            family.is_plain = plain
            for tensor, *places in family.tensors:
                places[plain].point(tensor)

    def _add(self, found: list[tuple[_Tensor, int]], descriptor: int) -> None:
        if not found:
            return
        mapping = self._resources.enter_context(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        buffer = call("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p(start), c_size_t(len(mapping)))
        self._resources.callback(call, "ggml_backend_buffer_free", None, c_void_p(buffer))
        call("ggml_backend_buffer_set_usage", None, c_void_p(buffer), _WEIGHTS)
        for tensor, offset in found:
            places = _Place(tensor.buffer, tensor.data, tensor.extra), _Place(buffer, start + offset, None)
            self._families[tensor.type, tensor.ne[2] > 1].tensors.append((tensor, *places))


def _repacked(model: llama_cpp.llama_model_p, path: Path) -> Iterator[tuple[_Tensor, int]]:
    """The layers' repacked tensors, with their offsets in this file."""
    with gguf_header(path) as gguf:
        if not gguf:
            return
        start = call("gguf_get_data_offset", c_size_t, gguf)
        for index in map(c_int64, range(call("gguf_get_n_tensors", c_int64, gguf))):
            name = call("gguf_get_tensor_name", c_char_p, gguf, index)
            found = name.startswith(b"blk.") and call(_GET_TENSOR, POINTER(_Tensor), c_void_p(model), name)
            if (
                found
                and (tensor := found.contents).name == name
                and tensor.buffer
                and call("ggml_backend_buffer_name", c_char_p, c_void_p(tensor.buffer)) == b"CPU_REPACK"
                and call("ggml_nbytes", c_size_t, found)
                == call("gguf_get_tensor_size", c_size_t, gguf, index)
            ):
                yield tensor, start + call("gguf_get_tensor_offset", c_size_t, gguf, index)


def _remembered_or_measured(family: _Family, threads: int) -> int:
    largest = max((tensor.ne[0] * tensor.ne[1], tensor.ne[0], tensor.type) for tensor, _, _ in family.tensors)
    circumstances = (
        llama_cpp.__version__,
        llama_cpp.llama_print_system_info(),
        platform.node(),
        threads,
        largest,
    )
    name = Path("kernels", hashlib.sha256(repr(circumstances).encode()).hexdigest()[:32])
    with suppress(OSError, ValueError, RuntimeError):  # the last where the user has no home
        return int((cache_root() / name).read_text())
    alike = cycle(one for one in family.tensors if (one[0].ne[0] * one[0].ne[1], one[0].ne[0]) == largest[:2])
    least = _NEVER
    for tokens in _BATCHES:
        times = [
            [_seconds(*next(alike), plain, tokens, threads) for plain in (False, True)]
            for _ in range(_REPEATS)
        ]
        repacked, plain = np.min(times, axis=0)
        if plain > _WORTH_IT * repacked:
            break
        least = tokens
    with suppress(OSError, RuntimeError):
        path = cache_root() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(least))
    return least


def _seconds(
    tensor: _Tensor, repacked: _Place, plain: _Place, is_plain: bool, tokens: int, threads: int
) -> float:
    """Of one multiplication, by the first rows of the tensor or of its first expert."""
    weights = (plain if is_plain else repacked).point(_Tensor.from_buffer_copy(tensor))
    weights.ne[1], weights.ne[2] = min(tensor.ne[1], _MOST_ROWS), 1
    weights.nb[2] = weights.nb[3] = weights.nb[1] * weights.ne[1]
    ctypes.string_at(weights.data, weights.nb[2])  # so that no page is faulted in meanwhile
    memory = np.ones(2 * tokens * (weights.ne[0] + weights.ne[1]) + 2**18 * (threads + 4), np.float32)
    context = c_void_p(call("ggml_init", c_void_p, _InitParams(memory.nbytes, memory.ctypes.data, False)))
    try:
        inputs = call("ggml_new_tensor_2d", c_void_p, context, _F32, c_int64(weights.ne[0]), c_int64(tokens))
        product = call("ggml_mul_mat", c_void_p, context, ctypes.byref(weights), c_void_p(inputs))
        graph = c_void_p(call("ggml_new_graph", c_void_p, context))
        call("ggml_build_forward_expand", None, graph, c_void_p(product))
        began = time.perf_counter()
        call("ggml_graph_compute_with_ctx", c_int, context, graph, threads)
        return time.perf_counter() - began
    finally:
        call("ggml_free", None, context)
