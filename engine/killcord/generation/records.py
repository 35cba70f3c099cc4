"""What is kept and told of requests: counts, the log line, the observer and the recent past."""

import logging
import time
from collections import Counter, deque

from killcord.generation.run import Run, Strand
from killcord.observer import Observer
from killcord.status import Outcome, Span

logger = logging.getLogger("killcord.request")

_REMEMBERED = 512


class Records:
    def __init__(self, observer: Observer) -> None:
        self.counts = Counter[str]()
        self.spans = deque[Span](maxlen=_REMEMBERED)
        self._observer = observer

    def output(self, strand: Strand, now: float) -> None:
        if strand.last_token_at is None:
            strand.first_token_at = now
            self._observer.first_token(now - strand.run.created_at)
        else:
            self._observer.gap(now - strand.last_token_at)
        strand.last_token_at = now

    def released(self, strand: Strand) -> None:
        now = time.monotonic()
        if not strand.cause and (cancelled_at := strand.job.token.set_at):
            self._observer.freed(now - cancelled_at)
        if span := span_of(strand, now):
            self.spans.append(span)

    def conclude(self, run: Run, outcome: Outcome, cause: str) -> None:
        """The first outcome stands. The log gets numbers and fixed words, never a user's text."""
        if run.outcome or run.ready is None:
            return
        run.outcome = outcome
        self.counts[outcome] += 1
        self._observer.ended(outcome, cause)
        now = time.monotonic()

        def milliseconds(moments: list[float | None], otherwise: float | None = None) -> str:
            moment = min(filter(None, moments), default=otherwise)
            return "-" if moment is None else f"{1000 * (moment - run.created_at):.0f}"

        logger.info(
            "id=%s outcome=%s cause=%s prompt_tokens=%d completion_tokens=%d %s "
            "queue_ms=%s first_token_ms=%s total_ms=%s",
            run.id,
            outcome,
            cause,
            run.prompt_tokens,
            sum(strand.generated for strand in run.strands),
            _reuse(run),
            milliseconds([strand.job.admitted_at for strand in run.strands], now),
            milliseconds([strand.first_token_at for strand in run.strands]),
            milliseconds([now]),
        )


def span_of(strand: Strand, ended_at: float | None = None) -> Span | None:
    """None for a choice that never had a slot."""
    job = strand.job
    if job.slot is None or job.admitted_at is None:
        return None
    return Span(
        id=job.request_id,
        slot=job.slot,
        started_at=job.admitted_at,
        first_token_at=strand.first_token_at,
        cancelled_at=None if strand.cause else job.token.set_at,
        ended_at=ended_at,
        outcome="finished" if strand.cause else strand.run.outcome,
        prompt_tokens=job.sequence.prompt_length,
        cached_tokens=job.sequence.cached,
        generated_tokens=strand.generated,
    )


def _reuse(run: Run) -> str:
    sequence = run.strands[0].job.sequence if run.strands else None
    if sequence is None or (report := sequence.report) is None:
        return "cached_tokens=0 cache=-"
    message = "-" if report.message is None else report.message
    where = f"at_token={report.token} at_message={message}"
    return f"cached_tokens={sequence.cached} cache={report.match} {where}"
