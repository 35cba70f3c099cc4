"""Who held which slot, and when. A slot's number is only for display."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from killcord.runtime.job import Job
from killcord.values.status import Outcome, Span

_REMEMBERED = 512


@dataclass(slots=True)
class _Seat:
    slot: int
    started_at: float
    first_token_at: float | None = None


class SlotTimeline:
    def __init__(self) -> None:
        self._seats: dict[Job, _Seat] = {}
        self._past = deque[Span](maxlen=_REMEMBERED)

    def seat(self, jobs: Iterable[Job]) -> list[Job]:
        """Gives those that had no slot until now. Any that were paused lose theirs."""
        for job in [job for job in self._seats if not job.sequence.has_slot]:
            self.unseat(job, None)
        newcomers = [job for job in jobs if job not in self._seats]
        for job in newcomers:
            taken = {seat.slot for seat in self._seats.values()}
            self._seats[job] = _Seat(next(slot for slot in count() if slot not in taken), time.monotonic())
        return newcomers

    def note_token(self, job: Job) -> None:
        if (seat := self._seats.get(job)) and not seat.first_token_at:
            seat.first_token_at = time.monotonic()

    def unseat(self, job: Job, outcome: Outcome | None) -> None:
        if job in self._seats:
            self._past.append(self._span(job, time.monotonic(), outcome))
            del self._seats[job]

    def spans(self) -> list[Span]:
        return [*self._past, *(self._span(job, None, None) for job in self._seats)]

    def _span(self, job: Job, ended_at: float | None, outcome: Outcome | None) -> Span:
        seat, sequence = self._seats[job], job.sequence
        return Span(
            id=job.request.id,
            slot=seat.slot,
            started_at=seat.started_at,
            first_token_at=seat.first_token_at,
            cancelled_at=None if outcome == "finished" else job.submission.cancelled_at,
            ended_at=ended_at,
            outcome=outcome,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.cached,
            generated_tokens=sequence.generated,
        )
