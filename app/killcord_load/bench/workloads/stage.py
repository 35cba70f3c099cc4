"""What a workload is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from killcord_load.bench.plan import Pace
from killcord_load.bench.subject import Subject
from killcord_load.text.writer import Writer


@dataclass(frozen=True, slots=True)
class Stage:
    subject: Subject
    writer: Writer
    pace: Pace


@dataclass(frozen=True, slots=True)
class Sample:
    figure: float
    details: Mapping[str, float] = field(default_factory=dict)
