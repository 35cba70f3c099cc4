"""How many performance cores there are, on a processor that also has efficiency cores."""

import ctypes
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from killcord.backend.system_files import read_number, read_text

_SLOW = 2 / 3  # of the fastest core's capacity: ARM's middle cores are above it, and its little ones below


def performance_cores(root: Path) -> int | None:
    """None where the system does not tell."""
    if sys.platform == "darwin":
        return on_macos(_sysctl)
    return on_linux(root, os.sched_getaffinity(0)) if sys.platform == "linux" else None


def on_linux(root: Path, allowed: Collection[int]) -> int | None:
    """Of the `allowed` CPUs. A process that is kept off the fast ones uses those that it has."""
    efficient = _cpu_list(read_text(root / "sys/devices/cpu_atom/cpus"))  # Intel's
    cpus = [root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed if cpu not in efficient]
    capacities = {cpu: read_number(cpu / "cpu_capacity") or 0 for cpu in cpus}
    least = _SLOW * max(capacities.values(), default=0)
    fast = [cpu for cpu in cpus if capacities[cpu] >= least]
    return len({read_text(cpu / "topology/thread_siblings_list") or cpu for cpu in fast}) or None


def on_macos(sysctl: Callable[[str], bytes]) -> int | None:
    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), sys.byteorder)

    levels = (f"hw.perflevel{level}" for level in range(number("hw.nperflevels")))
    fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(number(f"{level}.physicalcpu") for level in fast) or None


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t())
    return b"" if failed else value.raw[: size.value]


def _cpu_list(text: str) -> set[int]:
    """As in `0-3,8`."""
    spans = (span.split("-") for span in text.split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
