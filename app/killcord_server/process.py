"""Settings of the whole process, which a server may change and a library may not."""

import ctypes
import gc
import operator
import platform
import sys
from contextlib import suppress
from functools import cache, partial

from trio_util import run_and_cancelling

from killcord_server.http.service import Service

_OWN_DESCRIPTORS = 256
_SURE_DESCRIPTORS = 10240  # macOS has no hard limit, but may refuse more than this
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SWITCH_SECONDS = 0.0005
_BYTES_A_TRIM = 2**24
QUIET_SECONDS = 2.0


def prepare(connections: int) -> None:
    # A step lets go of the interpreter dozens of times, and each time waits this long for a busy thread.
    sys.setswitchinterval(_SWITCH_SECONDS)
    allow_descriptors(2 * connections + _OWN_DESCRIPTORS)
    if _has_glibc():
        # Otherwise each new thread may get a heap of its own, which an unload cannot give back in full.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        # Otherwise what is made of large bodies goes on the heap, which then stays at its largest.
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


def allow_descriptors(wanted: int) -> None:
    """The usual soft limit is 1,024 on Linux and 256 on macOS."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
        for limit in (min(wanted, _SURE_DESCRIPTORS), wanted):
            if soft != resource.RLIM_INFINITY and limit > soft:
                with suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


async def tidy(service: Service) -> None:
    """Give back garbage and the holes in the heap: after a burst, and amid large bodies."""

    async def when_quiet() -> None:
        while True:
            await service.busy.wait_value(True)
            await service.busy.wait_value(False, held_for=QUIET_SECONDS)
            gc.collect()
            _trim_heap()

    async with run_and_cancelling(when_quiet):
        while True:
            await service.bytes_read.wait_value(
                partial(operator.le, service.bytes_read.value + _BYTES_A_TRIM)
            )
            _trim_heap()


def _trim_heap() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
