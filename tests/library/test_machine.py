"""What the machine has to offer, read from made-up /proc and /sys trees."""

import resource
from types import SimpleNamespace

import pytest

from killcord.backend.llama import core_kinds, machine
from killcord_server.process import allow_descriptors
from support.system_files import write_tree

GIB = 2**30
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
SLICE, UNIT = "sys/fs/cgroup/system.slice", "sys/fs/cgroup/system.slice/killcord.service"
SYSTEMD = {"proc/self/cgroup": "0::/system.slice/killcord.service", "proc/self/mountinfo": V2}
UNLIMITED = 2**63 - 4096


def v1(group, top):
    """As on a host that mounts both versions, with the controllers in the first."""
    mounts = [
        "29 24 0:25 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
        f"30 24 0:26 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset",
        f"31 24 0:27 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
        f"32 24 0:28 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
    ]
    groups = f"5:memory:{group}\n4:cpu,cpuacct:{group}\n3:cpuset:/\n0::/"
    return {"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join(mounts)}


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """16 cores, and 64 GiB of which 40 are free."""
    memory = SimpleNamespace(total=64 * GIB, available=40 * GIB)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine.loky, "cpu_count", lambda only_physical_cores: 16)
    monkeypatch.setattr(core_kinds.os, "sched_getaffinity", lambda _: range(32), raising=False)


TREES = {
    "no cgroups": ({}, 16, 64, 40),
    "no limits": (SYSTEMD | {f"{UNIT}/memory.max": "max", f"{UNIT}/cpu.max": "max 100000"}, 16, 64, 40),
    "more than the machine has": (SYSTEMD | {f"{UNIT}/memory.max": 99 * GIB}, 16, 64, 40),
    "a container with page cache": (
        {
            "proc/self/cgroup": "0::/",
            "proc/self/mountinfo": V2,
            "sys/fs/cgroup/cpu.max": "400000 100000",
            "sys/fs/cgroup/memory.max": 8 * GIB,
            "sys/fs/cgroup/memory.current": 7 * GIB,
            "sys/fs/cgroup/memory.stat": f"shmem {GIB}\nactive_file {2 * GIB}\ninactive_file {3 * GIB}",
        },
        *(4, 8, 6),
    ),
    "a systemd unit": (
        SYSTEMD
        | {f"{UNIT}/cpu.max": "250000 100000", f"{UNIT}/memory.max": 8 * GIB, f"{UNIT}/memory.high": 6 * GIB},
        *(3, 6, 6),
    ),
    "a slice that others have nearly filled": (
        SYSTEMD
        | {f"{UNIT}/memory.max": 8 * GIB, f"{UNIT}/memory.current": GIB, f"{UNIT}/cpu.max": "800000 100000"}
        | {f"{SLICE}/memory.max": 16 * GIB, f"{SLICE}/memory.current": 13 * GIB}
        | {f"{SLICE}/cpu.max": "10000 100000"},
        *(1, 8, 3),
    ),
    "version 1 on the host": (
        v1("/jobs/one", "/")
        | {
            "sys/fs/cgroup/cpu,cpuacct/jobs/one/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu,cpuacct/jobs/one/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/cpu,cpuacct/jobs/cpu.cfs_quota_us": 100000,
            "sys/fs/cgroup/cpu,cpuacct/jobs/cpu.cfs_period_us": 50000,
            "sys/fs/cgroup/memory/jobs/one/memory.limit_in_bytes": UNLIMITED,
            "sys/fs/cgroup/memory/jobs/memory.limit_in_bytes": 8 * GIB,
            "sys/fs/cgroup/memory/jobs/memory.usage_in_bytes": 6 * GIB,
            "sys/fs/cgroup/memory/jobs/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
        },
        *(2, 8, 5),
    ),
    "version 1 in a container below a hidden limit": (
        v1(r"/pods/a\x2db", r"/pods/a\134x2db")
        | {
            "sys/fs/cgroup/memory/memory.limit_in_bytes": UNLIMITED,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {4 * GIB}",
        },
        *(16, 4, 3),
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_the_tightest_limit_holds(tmp_path, name):
    files, cores, total, spare = TREES[name]
    write_tree(tmp_path, files)
    assert machine.cores(tmp_path) == cores
    assert machine.total_memory(tmp_path) == total * GIB
    assert machine.spare_memory(0, tmp_path) == spare * GIB
    assert machine.spare_memory(4 * GIB, tmp_path) == max(0, spare - 4) * GIB


def per_cpu(file, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{file}": value for cpu, value in enumerate(values)}


INTEL = {"sys/devices/cpu_atom/cpus": "12-19,20,21-31"} | per_cpu(
    "topology/thread_siblings_list", [f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else cpu for cpu in range(32)]
)
ARM = per_cpu("cpu_capacity", [400] * 4 + [850] * 3 + [1024])


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (INTEL, range(32), 6),
        (INTEL, [0, 1, 2, 12, 20], 2),
        (INTEL, range(12, 32), None),
        (ARM, range(8), 4),
        (ARM, range(3), 3),
    ],
)
def test_linux_leaves_out_efficiency_cores_unless_there_are_no_others(tmp_path, files, allowed, cores):
    assert core_kinds.on_linux(write_tree(tmp_path, files), allowed) == cores


@pytest.mark.skipif(not machine.psutil.LINUX, reason="other systems are asked otherwise")
def test_the_threads_are_the_performance_cores(tmp_path):
    assert machine.cores(write_tree(tmp_path, INTEL)) == 6


@pytest.mark.parametrize(
    ("levels", "cores"),
    [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, None)],
)
def test_macos_leaves_out_efficiency_cores(levels, cores):
    values = {"hw.nperflevels": bytes([len(levels), 0, 0, 0])} if levels else {}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = bytes([count, 0, 0, 0])
    assert core_kinds.on_macos(lambda name: values.get(name, b"")) == cores


@pytest.mark.parametrize(
    ("soft", "hard", "wanted", "then"),
    [
        (256, resource.RLIM_INFINITY, 2304, 2304),
        (256, resource.RLIM_INFINITY, 20000, 20000),
        (256, resource.RLIM_INFINITY, 90000, 10240),
        (1024, 4096, 9000, 4096),
        (8192, 8192, 2304, 8192),
    ],
)
def test_descriptors_are_raised_as_far_as_the_system_lets_them(monkeypatch, soft, hard, wanted, then):
    limits = [soft, hard]

    def set_as_macos_does(_, new):
        if new[0] > 24576:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = new

    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", set_as_macos_does)
    allow_descriptors(wanted)
    assert limits == [then, hard]
