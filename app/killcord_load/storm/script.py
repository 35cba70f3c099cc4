"""Who arrives when, with which prompt, and how they leave. The seed alone decides it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from random import Random

from killcord_load.client.values import ChatMessage, Query
from killcord_load.leaving import Leaver, Way, arrival_seconds
from killcord_load.storm.plan import MOMENTS, StormPlan
from killcord_load.text.writer import TokenScale, Writer

_SPARE_TOKENS = 2000
_REQUEST = "\nContinue at length."
_SHORTEST_PATIENCE = 0.1  # of the longest
_QUEUED_PATIENCE = 0.1  # of the others'
_UPLOADED_SHARE = (0.05, 0.95)


class Prompts:
    """Cheap to make, and new to every cache: a number of its own, then a cutting from one long text."""

    def __init__(self, seed: int, scale: TokenScale, most_tokens: int) -> None:
        self._scale = scale
        self._text = Writer(f"{seed}/prompts", scale).prose(most_tokens + _SPARE_TOKENS)

    def query(self, rng: Random, prompt_tokens: int, max_tokens: int) -> Query:
        """`prompt_tokens` includes the chat template's. The number and the request are never cut."""
        seed = rng.randrange(1, 2**31)
        opening = f"{seed} "
        characters = round((prompt_tokens - self._scale.template_tokens) * self._scale.characters_per_token)
        length = max(0, characters - len(opening) - len(_REQUEST))
        start = int(rng.random() * (len(self._text) - length))
        return Query(
            [ChatMessage("user", opening + self._text[start : start + length] + _REQUEST)], max_tokens, seed
        )


@dataclass(frozen=True, slots=True)
class Visit:
    arrival_seconds: float
    moment: str
    leaver: Leaver


def kinds_of(plan: StormPlan, ways: Sequence[Way]) -> list[tuple[str, Way]]:
    return list(product([moment for moment in MOMENTS if moment in plan.moments], ways))


def script(plan: StormPlan, ways: Sequence[Way], prompts: Prompts) -> Iterator[Visit]:
    """Without end. The kinds are dealt like cards, so that each comes once before any comes again."""
    rng, kinds = Random(f"{plan.seed}/leavers"), kinds_of(plan, ways)
    index, arrival = 0, 0.0
    while kinds:
        for moment, way in rng.sample(kinds, len(kinds)):
            if index % plan.burst == 0:
                arrival = arrival_seconds(index, plan.rate, rng)
            index += 1
            patience = plan.patience_seconds * rng.uniform(_SHORTEST_PATIENCE, 1)
            prompt_tokens = plan.prefill_tokens if moment == "prefill" else plan.prompt_tokens
            leaver = Leaver(
                query=prompts.query(rng, prompt_tokens, plan.leaver_tokens),
                streamed=moment != "unstreamed",
                patience_seconds=patience * _QUEUED_PATIENCE if moment == "queued" else patience,
                waits_for_text=moment == "stream",
                uploaded_share=rng.uniform(*_UPLOADED_SHARE) if moment == "upload" else 1.0,
                way=way,
                hold_seconds=plan.hold_seconds,
            )
            yield Visit(arrival, moment, leaver)
