"""The clients that wait for every reply, and the record of how they fared."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

import trio
from trio_util import AsyncValue

from killcord_load.client.errors import RequestFailed, TimedOut
from killcord_load.client.receiving import ReceivedReply
from killcord_load.client.values import Query
from killcord_load.storm.plan import StormPlan
from killcord_load.storm.report import PatientFailure, Percentiles, Phase, PhaseFigures
from killcord_load.storm.timeline import Timeline
from killcord_load.storm.warm_up import StormTarget

_STEP = math.log(1.01)
_SHORTEST_SECONDS = 1e-6
_PAUSE_AFTER_FAILURE_SECONDS = 0.1  # a refusal is quick, and would be asked for thousands of times a second
_SLOWDOWN_ALLOWED = 1.5
_JITTER_SECONDS = 0.05


class Histogram:
    """Percentiles of any number of durations, in bounded memory. Each is at most 1% too high."""

    def __init__(self) -> None:
        self._counts = Counter[int]()
        self._longest = 0.0

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SHORTEST_SECONDS)) / _STEP)] += 1
        self._longest = max(self._longest, seconds)

    def percentiles(self) -> Percentiles | None:
        if not self._counts:
            return None
        return Percentiles(self._counts.total(), self._at(0.5), self._at(0.9), self._at(0.99), self._longest)

    def _at(self, share: float) -> float:
        remaining = math.ceil(share * self._counts.total())
        for bucket in sorted(self._counts):
            remaining -= self._counts[bucket]
            if remaining <= 0:
                break
        return min(self._longest, math.exp(bucket * _STEP))


@dataclass(slots=True)
class _Record:
    tokens: float = 0.0
    replies: Histogram = field(default_factory=Histogram)
    first_tokens: Histogram = field(default_factory=Histogram)
    gaps: Histogram = field(default_factory=Histogram)


class Patients:
    def __init__(self, plan: StormPlan, target: StormTarget, timeline: Timeline) -> None:
        self.failures: list[PatientFailure] = []
        self.held_up_until = 0.0
        self.yet_to_hear = AsyncValue(frozenset(range(plan.patients)))
        # One has recovered when it has had a reply, asked for after the storm, at the baseline's pace.
        self.yet_to_recover = AsyncValue(frozenset(range(plan.patients)))
        self._plan = plan
        self._target = target
        self._timeline = timeline
        self._records = defaultdict[Phase, _Record](_Record)
        self._stopping = False

    @property
    def usual_seconds(self) -> float | None:
        replies = self._records["baseline"].replies.percentiles()
        return replies.p90 if replies else None

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for patient in range(self._plan.patients):
                nursery.start_soon(self._ask_in_a_loop, patient)
        self._timeline.end = trio.current_time()

    def stop(self) -> None:
        """They still wait for the replies that they have asked for."""
        self._stopping = True

    def figures(self, phase: Phase, end: float) -> PhaseFigures:
        record, start = self._records[phase], self._timeline.starts[phase]
        replies = record.replies.percentiles()
        return PhaseFigures(
            start_seconds=self._timeline.seconds_at(start),
            seconds=end - start,
            replies=replies.count if replies else 0,
            tokens_per_second=record.tokens / (end - start) if end > start else 0.0,
            first_token_seconds=record.first_tokens.percentiles(),
            gap_seconds=record.gaps.percentiles(),
        )

    async def _ask_in_a_loop(self, patient: int) -> None:
        plan, rng = self._plan, Random(f"{self._plan.seed}/patient/{patient}")
        while not self._stopping:
            query = self._target.prompts.query(rng, plan.prompt_tokens, plan.patient_tokens)
            start, heard = trio.current_time(), ReceivedReply()
            try:
                await self._ask(query, heard)
            except RequestFailed as error:
                self._note_failure(patient, start, heard, error)
                # The wait that never ended counts too, or a starved client would improve the percentiles.
                unended = [trio.current_time()] if isinstance(error, TimedOut) else []
                self._note_waits([start, *heard.text_times, *unended])
                await trio.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
            else:
                self._note_reply(patient, start, heard)
                self._note_waits([start, *heard.text_times])
            self.yet_to_hear.value -= {patient}

    async def _ask(self, query: Query, heard: ReceivedReply) -> None:
        with trio.move_on_after(self._plan.timeout_seconds) as waiting:
            await self._target.client.ask(query, streamed=True, into=heard)
        if waiting.cancelled_caught:
            raise TimedOut(f"the reply took over {self._plan.timeout_seconds:g} s")

    def _note_reply(self, patient: int, start: float, heard: ReceivedReply) -> None:
        timeline, now = self._timeline, trio.current_time()
        self._records[timeline.phase_of_wait(start, now)].replies.add(now - start)
        # Only a whole reply has usage. Its tokens are dealt out over the times at which its text came.
        times = heard.text_times or [now]
        tokens = (heard.usage.completion_tokens if heard.usage else len(heard.text_times)) / len(times)
        for moment in times:
            self._records[timeline.phase_at(moment)].tokens += tokens
            timeline.add_tokens(moment, tokens)
        if timeline.phase_at(now) == "recovery" and patient in self.yet_to_recover.value:
            usual = self.usual_seconds or 0.0
            if now - start > usual * _SLOWDOWN_ALLOWED + _JITTER_SECONDS:
                self.held_up_until = max(self.held_up_until, now - usual)
            elif timeline.phase_at(start) == "recovery":
                self.yet_to_recover.value -= {patient}

    def _note_waits(self, times: list[float]) -> None:
        for index, (earlier, later) in enumerate(pairwise(times)):
            record = self._records[self._timeline.phase_of_wait(earlier, later)]
            (record.gaps if index else record.first_tokens).add(later - earlier)

    def _note_failure(self, patient: int, start: float, heard: ReceivedReply, error: RequestFailed) -> None:
        timeline, now = self._timeline, trio.current_time()
        if patient in self.yet_to_recover.value:
            self.held_up_until = now
        failure = PatientFailure(
            patient=patient,
            phase=timeline.phase_of_wait(start, now),
            started_seconds=timeline.seconds_at(start),
            failed_seconds=timeline.seconds_at(now),
            cause=error.cause,
            message=str(error),
            status=heard.status,
            headers=heard.headers,
            text_parts=len(heard.text_times),
        )
        self.failures.append(failure)
