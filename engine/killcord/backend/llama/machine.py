"""What this machine, or the container or service that we run in, has to offer."""

from pathlib import Path

import loky
import psutil

from killcord.backend.llama import cgroups
from killcord.backend.llama.core_kinds import performance_cores
from killcord.backend.system_files import ROOT


def cores(root: Path = ROOT) -> int:
    """Hyperthreads and efficiency cores slow llama.cpp down, and threads beyond a quota stall it."""
    physical = int(loky.cpu_count(only_physical_cores=True))
    return min(physical, performance_cores(root) or physical, *cgroups.cpu_limits(root))


def cpus() -> int:
    """Of the whole machine, hyperthreads too, since the system's load figures cover them all."""
    return psutil.cpu_count() or cores()


def total_memory(root: Path = ROOT) -> int:
    return min([psutil.virtual_memory().total, *(limit.total for limit in cgroups.memory_limits(root))])


def spare_memory(mapped: int, root: Path = ROOT) -> int:
    """The system counts mapped weights as memory that it could take back, but we need them to stay."""
    within_limits = (limit.total - limit.used for limit in cgroups.memory_limits(root))
    return max(0, min([psutil.virtual_memory().available, *within_limits]) - mapped)
