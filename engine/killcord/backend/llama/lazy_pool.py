"""Keeps a pool in RAM from costing memory or time until its cells are used. Only on Linux.

llama.cpp fills a new pool with zeros, which touches every page. The system can give zeros for nothing, so
large CPU buffers get a `clear` that hands their pages back instead.
"""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint8, c_void_p
from functools import cache
from pathlib import Path

from killcord.backend.llama.native import call

_LARGE = 2**25 + 1  # From this size on, malloc always makes a mapping of its own.
_ALLOCATE, _CLEAR = 1, 9  # their places in `ggml_backend_buffer_type_i` and `ggml_backend_buffer_i`
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_MAPPING = re.compile(
    r"^\S+ (\S+) \S+ \S+ (\d+).*\nSize: +(\d+)[\s\S]*?\nRss: +(\d+)[\s\S]*?\nVmFlags:(.*)", re.MULTILINE
)


def _clear(buffer: int, value: int) -> None:
    start = call("ggml_backend_buffer_get_base", c_void_p, c_void_p(buffer))
    end = start + call("ggml_backend_buffer_get_size", c_size_t, c_void_p(buffer))
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if sys.platform == "linux" and not value:
        libc, pages = ctypes.CDLL(None), (c_void_p(first), c_size_t(last - first))
        # Huge pages make the first use quick. The last mark is how `promised_bytes` knows a pool.
        failed, *_ = (
            libc.madvise(*pages, c_int(advice))
            for advice in (mmap.MADV_DONTNEED, mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP)
        )
        if not failed:
            ctypes.memset(start, 0, first - start)
            start = last
    ctypes.memset(start, value, end - start)


@cache
def install() -> object:
    """For the rest of the process, since llama.cpp has one type of CPU buffer. Gives what must stay alive."""
    if sys.platform != "linux":
        return None
    functions = (c_void_p * (_ALLOCATE + 1)).from_address(call("ggml_backend_cpu_buffer_type", c_void_p))
    allocate, clear = _Allocate(functions[_ALLOCATE] or 0), CFUNCTYPE(None, c_void_p, c_uint8)(_clear)

    def allocate_lazily(buffer_type: int, size: int) -> int | None:
        buffer: int | None = allocate(buffer_type, size)
        if buffer and size >= _LARGE:
            (c_void_p * (_CLEAR + 1)).from_address(buffer)[_CLEAR] = ctypes.cast(clear, c_void_p).value
        return buffer

    functions[_ALLOCATE] = ctypes.cast(replacement := _Allocate(allocate_lazily), c_void_p).value
    return replacement


def promised_bytes() -> int:
    """What this process's models need and the system counts as free: unused cells, and mapped weights."""
    promised = 0
    with suppress(OSError):
        for mode, inode, size, resident, flags in _MAPPING.findall(
            Path("/proc/self/smaps").read_text(errors="replace")
        ):
            if int(size) * 1024 >= _LARGE - 2 * mmap.PAGESIZE:
                if inode == "0" and "dd" in flags.split():
                    promised += int(size) - int(resident)
                elif mode == "r--s":
                    promised += int(resident)
    return promised * 1024
