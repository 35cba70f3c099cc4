"""Measurements -> medians, spreads and ratios. A `Report` is also the shape of the JSON."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from killcord_load.bench.measuring import Measurement
from killcord_load.bench.plan import BenchPlan
from killcord_load.bench.workloads import WORKLOADS, Group, Unit, Variant, counted

RATIO_CAP = 4.0  # in a headline, so that one large gain cannot hide several losses


@dataclass(frozen=True, slots=True)
class Miss:
    """Why there is no figure."""

    kind: Literal["failed", "unsupported", "skipped"]
    reason: str


@dataclass(frozen=True, slots=True)
class Trial:
    workload: str
    label: str
    repeat: int
    outcome: Measurement | Miss


@dataclass(frozen=True, slots=True)
class ServerFacts:
    label: str
    url: str
    hybrid: bool
    model: str | None
    characters_per_token: float
    streams_usage: bool
    variant: Variant = "main"


@dataclass(frozen=True, slots=True)
class Cell:
    """One workload on one server: a miss, or all the rest. `spread` is the range over the median."""

    miss: Miss | None = None
    median: float | None = None
    spread: float | None = None
    ratio: float | None = None
    details: Mapping[str, float] = field(default_factory=dict)
    samples: Sequence[Measurement] = ()


@dataclass(frozen=True, slots=True)
class Row:
    figure: str
    unit: Unit
    cells: Mapping[str, Cell]


@dataclass(frozen=True, slots=True)
class Mean:
    ratio: float
    workloads: int


@dataclass(frozen=True, slots=True)
class Headline:
    """The geometric mean of one group's capped ratios, over `workloads` of the `group_size` that it has."""

    ratio: float
    workloads: int
    group_size: int
    worst: str
    worst_ratio: float


@dataclass(frozen=True, slots=True)
class BenchReport:
    seed: int
    repeats: int
    labels: Sequence[str]
    baseline: str
    servers: Sequence[ServerFacts]
    workloads: Mapping[str, Row]
    geometric_means: Mapping[str, Mean]
    headlines: Mapping[Group, Mapping[str, Headline]]


def merit(figure: float, unit: Unit) -> float:
    """The figure turned so that higher is better."""
    return 1 / figure if unit == "s" else figure


def summarise(plan: BenchPlan, servers: Sequence[ServerFacts], trials: Sequence[Trial]) -> BenchReport:
    labels = [target.label for target in plan.targets]
    rows = {name: _row(name, labels, plan.baseline, trials) for name in plan.workloads}
    means = {}
    headlines: dict[Group, dict[str, Headline]] = {}
    for label in labels:
        if ratios := {name: ratio for name in counted(rows) if (ratio := rows[name].cells[label].ratio)}:
            means[label] = Mean(statistics.geometric_mean(ratios.values()), len(ratios))
        for group in get_args(Group):
            if headline := _headline(group, ratios):
                headlines.setdefault(group, {})[label] = headline
    return BenchReport(plan.seed, plan.repeats, labels, plan.baseline, servers, rows, means, headlines)


def _headline(group: Group, ratios: Mapping[str, float]) -> Headline | None:
    members = counted(name for name, workload in WORKLOADS.items() if workload.group == group)
    if not (measured := [name for name in members if name in ratios]):
        return None
    mean = statistics.geometric_mean(min(ratios[name], RATIO_CAP) for name in measured)
    worst = min(measured, key=ratios.__getitem__)
    return Headline(mean, len(measured), len(members), worst, ratios[worst])


def _row(name: str, labels: Sequence[str], baseline: str, trials: Sequence[Trial]) -> Row:
    unit = WORKLOADS[name].unit
    cells = {
        label: _cell([trial.outcome for trial in trials if (trial.workload, trial.label) == (name, label)])
        for label in labels
    }
    base = cells[baseline].median
    for label, cell in cells.items():
        if base and cell.median:
            cells[label] = replace(cell, ratio=merit(cell.median, unit) / merit(base, unit))
    return Row(WORKLOADS[name].figure, unit, cells)


def _cell(outcomes: Sequence[Measurement | Miss]) -> Cell:
    samples = []
    for outcome in outcomes:
        if isinstance(outcome, Miss):  # a median of only the repeats that went well would flatter
            return Cell(miss=outcome)
        samples.append(outcome)
    if not samples:
        return Cell(miss=Miss("skipped", "the run ended early"))
    figures = [sample.figure for sample in samples]
    median = statistics.median(figures)
    details = {
        name: statistics.median(sample.details[name] for sample in samples)
        for name in samples[0].details
        if all(name in sample.details for sample in samples)
    }
    spread = (max(figures) - min(figures)) / median if len(figures) > 1 else None
    return Cell(median=median, spread=spread, details=details, samples=samples)
