"""What a context and its model take in each memory, by llama.cpp's own account."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_size_t, c_void_p

import llama_cpp

from killcord.backend.fitting import Footprint, added
from killcord.backend.llama.devices import Device
from killcord.backend.llama.native import call

# It gives a `std::map`, and has no C form. Windows builds name it otherwise.
_BREAKDOWN = "_Z26llama_get_memory_breakdownPK13llama_context"
# The words that hold a map's root, and a node's two children: in libc++ on macOS, and else in libstdc++.
_ROOT, _CHILDREN = (1, (0, 1)) if sys.platform == "darwin" else (2, (2, 3))


class _Map(ctypes.Structure):
    _fields_ = (("words", c_void_p * 6),)


class _Node(ctypes.Structure):
    _fields_ = (("links", c_void_p * 4), ("buffer_type", c_void_p), ("sizes", c_size_t * 3))


def can_measure() -> bool:
    return hasattr(llama_cpp.llama_cpp._lib, _BREAKDOWN)


def footprints(context: llama_cpp.llama_context_p, devices: Sequence[Device]) -> list[Footprint]:
    """On each device, and last in RAM."""
    found, handles = [Footprint()] * (len(devices) + 1), [device.handle for device in devices]
    for buffer_type, footprint in _entries(call(_BREAKDOWN, _Map, c_void_p(context)).words[_ROOT]):
        handle = call("ggml_backend_buft_get_device", c_void_p, buffer_type)
        on_device = handle in handles and not call("ggml_backend_buft_is_host", c_bool, buffer_type)
        at = handles.index(handle) if on_device else -1
        found[at] = added(found[at], footprint)
    return found


def _entries(address: int | None) -> Iterator[tuple[c_void_p, Footprint]]:
    """Frees the nodes as it goes."""
    if address:
        node = _Node.from_buffer_copy(ctypes.string_at(address, ctypes.sizeof(_Node)))
        call("_ZdlPv", None, c_void_p(address))
        yield c_void_p(node.buffer_type), Footprint(*node.sizes)
        for child in _CHILDREN:
            yield from _entries(node.links[child])
