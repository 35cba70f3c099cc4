"""The workloads by name, in the order in which they run."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from killcord_load.bench.measuring import Measurement, TrialSetup
from killcord_load.bench.workloads import disturbance, reuse, speed, storm

Unit = Literal["tokens/s", "s"]


@dataclass(frozen=True, slots=True)
class Workload:
    run: Callable[[TrialSetup], Awaitable[Measurement]]
    figure: str
    unit: Unit
    hybrid: bool = False


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "single": Workload(speed.single, "one stream", "tokens/s"),
        "crowd": Workload(speed.crowd, "all streams", "tokens/s"),
        "prefill": Workload(speed.prefill, "first token", "s"),
        "fanout": Workload(reuse.fanout, "all replies", "s"),
        "stall": Workload(disturbance.stall, "longest gap", "s"),
        "hangup": Workload(disturbance.hangup, "first token", "s"),
        "storm": Workload(storm.storm, "patient clients", "tokens/s"),
        "agent": Workload(reuse.agent, "all replies", "s"),
        "agent-hybrid": Workload(reuse.agent, "all replies", "s", hybrid=True),
        "copy": Workload(speed.copy, "one stream", "tokens/s"),
        "schema": Workload(speed.schema, "one reply", "s"),
    }
)
