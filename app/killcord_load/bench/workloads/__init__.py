"""The workloads by name, in the order in which they run."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Literal

from killcord_load.bench.measuring import Measurement, TrialSetup
from killcord_load.bench.workloads import disturbance, everyday, extraction, reuse, speed, storm
from killcord_load.text.real import RealWriter
from killcord_load.text.writer import Writer

Unit = Literal["tokens/s", "s"]
Group = Literal["everyday work", "disturbances"]
# A server program can be run in several ways. All but the first are named by the flag of that name.
Variant = Literal["main", "hybrid", "window", "large", "large-draft", "small-pool", "small-pool-hybrid"]


@dataclass(frozen=True, slots=True)
class Workload:
    run: Callable[[TrialSetup], Awaitable[Measurement]]
    figure: str
    unit: Unit
    variant: Variant = "main"
    group: Group | None = None
    writer_type: type[Writer] = Writer
    restarts: bool = False
    rerun_of: str | None = None  # the workload that this one is, but for the server's flags


_disturbance = partial(Workload, group="disturbances")
_everyday = partial(Workload, group="everyday work", writer_type=RealWriter)


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "single": Workload(speed.single, "one stream", "tokens/s"),
        "crowd": Workload(speed.crowd, "all streams", "tokens/s"),
        "prefill": Workload(speed.prefill, "first token", "s"),
        "fanout": Workload(reuse.fanout, "all replies", "s"),
        "stall": _disturbance(disturbance.stall, "longest gap", "s"),
        "hangup": _disturbance(disturbance.hangup, "first token", "s"),
        "storm": _disturbance(storm.storm, "patient clients", "tokens/s"),
        "agent": Workload(reuse.agent, "all replies", "s"),
        "agent-hybrid": Workload(reuse.agent, "all replies", "s", variant="hybrid"),
        "copy": Workload(speed.copy, "one stream", "tokens/s"),
        "schema": Workload(speed.schema, "one reply", "s"),
        "chat": _everyday(everyday.chat, "one stream", "tokens/s", "large"),
        "edit": _everyday(everyday.edit, "one stream", "tokens/s", "large"),
        "prompt": _everyday(everyday.prompt, "first token", "s", "large"),
        "team": _everyday(everyday.team, "all replies", "s", "small-pool"),
        "team-hybrid": _everyday(everyday.team, "all replies", "s", "small-pool-hybrid"),
        "restart": _everyday(everyday.restart, "first token", "s", restarts=True),
        "deep": _everyday(everyday.deep, "all replies", "s"),
        "latecomer": _everyday(disturbance.latecomer, "first token", "s"),
        "hybrid-copy": _everyday(everyday.predictable, "one stream", "tokens/s", "hybrid"),
        "window-copy": _everyday(everyday.predictable, "one stream", "tokens/s", "window"),
        "extract": _everyday(extraction.extract, "all replies", "s", "large"),
        "chat-draft": _everyday(everyday.chat, "one stream", "tokens/s", "large-draft", rerun_of="chat"),
    }
)


def counted(names: Iterable[str]) -> list[str]:
    """Those that go into a mean, where no work may count twice."""
    return [name for name in names if not WORKLOADS[name].rerun_of]
