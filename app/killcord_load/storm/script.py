"""Who arrives when, and how they leave. The seed alone decides it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from random import Random

from killcord_load.leaving import Leaver, Way, arrival_seconds
from killcord_load.storm.plan import MOMENTS, StormPlan
from killcord_load.storm.prompts import Prompts

_SHORTEST_PATIENCE = 0.1  # of the longest
_QUEUED_PATIENCE = 0.1  # of the others'
_UPLOADED_SHARE = (0.05, 0.95)


@dataclass(frozen=True, slots=True)
class Visit:
    arrival_seconds: float
    moment: str
    leaver: Leaver


def kinds_of(plan: StormPlan, ways: Sequence[Way]) -> list[tuple[str, Way]]:
    return list(product([moment for moment in MOMENTS if moment in plan.moments], ways))


def script(plan: StormPlan, ways: Sequence[Way], prompts: Prompts) -> Iterator[Visit]:
    """Without end. The kinds are dealt like cards, so that each comes once before any comes again."""
    chance, kinds = Random(f"{plan.seed}/leavers"), kinds_of(plan, ways)
    index, arrival = 0, 0.0
    while kinds:
        for moment, way in chance.sample(kinds, len(kinds)):
            if index % plan.burst == 0:
                arrival = arrival_seconds(index, plan.rate, chance)
            index += 1
            patience = plan.patience_seconds * chance.uniform(_SHORTEST_PATIENCE, 1)
            prompt_tokens = plan.prefill_tokens if moment == "prefill" else plan.prompt_tokens
            leaver = Leaver(
                ask=prompts.ask(chance, prompt_tokens, plan.leaver_tokens),
                streamed=moment != "unstreamed",
                patience_seconds=patience * _QUEUED_PATIENCE if moment == "queued" else patience,
                waits_for_text=moment == "stream",
                uploaded_share=chance.uniform(*_UPLOADED_SHARE) if moment == "upload" else 1.0,
                way=way,
                hold_seconds=plan.hold_seconds,
            )
            yield Visit(arrival, moment, leaver)
