"""Settings of the whole process, which a server may change and a library may not."""

import ctypes
import gc
import platform
import sys

import psutil

from killcord_server.http.service import Service

_OWN_DESCRIPTORS = 256
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SWITCH_SECONDS = 0.0005
QUIET_SECONDS = 2.0


def prepare(connections: int) -> None:
    # A step lets go of the interpreter dozens of times, and each time waits this long for a busy thread.
    sys.setswitchinterval(_SWITCH_SECONDS)
    if psutil.LINUX:  # whose usual soft limit is 1,024 descriptors
        soft, hard = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        wanted = min(hard, 2 * connections + _OWN_DESCRIPTORS)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (max(soft, wanted), hard))
    if _has_glibc():
        # Otherwise each new thread may get a heap of its own, which an unload cannot give back in full.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        # Otherwise what is made of large bodies goes on the heap, which then stays at its largest.
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


async def tidy_when_quiet(service: Service) -> None:
    """After a burst, give back what its connections left as garbage and as holes in the heap."""
    while True:
        await service.busy.wait_value(True)
        await service.busy.wait_value(False, held_for=QUIET_SECONDS)
        gc.collect()
        if _has_glibc():
            ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
