"""The limits that Linux's control groups, of either version, put on this process.

A container, a systemd unit and each slice above it may all set one. `root` is where /proc and /sys are.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from killcord.backend.system_files import read_number, read_text

_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # Above `high` a process all but stops.
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


@dataclass(frozen=True, slots=True)
class MemoryLimit:
    total: int
    used: int  # by all processes under the limit, without what the kernel can take back


def memory_limits(root: Path) -> Iterator[MemoryLimit]:
    for group in _groups("memory", root):
        stat = {
            key: int(value)
            for key, value in re.findall(r"^(\w+) (\d+)$", read_text(group / "memory.stat"), re.MULTILINE)
        }
        # Version 1 also tells the limit of the groups above, which a container cannot see.
        stated = [*(read_number(group / name) for name in _LIMITS), stat.get("hierarchical_memory_limit")]
        if limits := [limit for limit in stated if limit is not None]:
            used = read_number(group / "memory.current") or read_number(group / "memory.usage_in_bytes") or 0
            reclaimable = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in _RECLAIMABLE)
            yield MemoryLimit(min(limits), max(0, used - reclaimable))


def cpu_limits(root: Path) -> Iterator[int]:
    """In CPUs, rounded up."""
    for group in _groups("cpu", root):
        old = (read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        if quota := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", read_text(group / "cpu.max") or " ".join(old)):
            yield math.ceil(int(quota[1]) / int(quota[2]))


def _groups(controller: str, root: Path) -> list[Path]:
    """The folder of this process's group, and of those above it as far as they are mounted."""
    lines = re.findall(r"^\d+:([^:\n]*):(.*)$", read_text(root / "proc/self/cgroup"), re.MULTILINE)
    paths = {name: PurePosixPath(path) for names, path in lines for name in names.split(",")}
    is_old = controller in paths  # Where both versions are mounted, a controller is in only one.
    if (own := paths.get(controller if is_old else "")) is None:
        return []
    groups: list[Path] = []
    for top, folder, kind, options in _mounts(root):
        if (kind == "cgroup" and controller in options) if is_old else kind == "cgroup2":
            visible = (path for path in (own, *own.parents) if path.is_relative_to(top))
            groups += (folder / path.relative_to(top) for path in visible if ".." not in path.parts)
    return groups


def _mounts(root: Path) -> Iterator[tuple[str, Path, str, list[str]]]:
    """Of each, the group that it begins at, its folder, its kind and its options."""
    pattern = r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$"
    for top, folder, kind, options in re.findall(
        pattern, read_text(root / "proc/self/mountinfo"), re.MULTILINE
    ):
        yield _unescaped(top), root / _unescaped(folder), kind, options.split(",")


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
