"""Settings of the whole process, which a server may change and a library may not."""

import ctypes
import platform

import psutil

_OWN_DESCRIPTORS = 256
_M_ARENA_MAX = -8


def prepare(connections: int) -> None:
    if psutil.LINUX:  # whose usual soft limit is 1,024 descriptors
        soft, hard = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        wanted = min(hard, 2 * connections + _OWN_DESCRIPTORS)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (max(soft, wanted), hard))
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each new thread may get a heap of its own, which an unload cannot give back in full.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
