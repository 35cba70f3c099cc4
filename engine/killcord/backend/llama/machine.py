"""What this machine, or the container that we run in, has to offer."""

from pathlib import Path

import loky
import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def cores() -> int:
    """Hyperthreads slow llama.cpp down, and threads beyond a container's quota stall it."""
    return int(loky.cpu_count(only_physical_cores=True))


def cpus() -> int:
    """Of the whole machine, hyperthreads too, since the system's load figures cover them all."""
    return psutil.cpu_count() or cores()


def total_memory() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    machine = psutil.virtual_memory().total
    return machine if limit == "max" else min(machine, int(limit))


def spare_memory(mapped: int) -> int:
    """The system counts mapped weights as memory that it could take back, but we need them to stay."""
    own = psutil.Process().memory_info().rss
    return max(0, min(psutil.virtual_memory().available - mapped, total_memory() - max(own, mapped)))
