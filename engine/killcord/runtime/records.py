"""What is kept and told of requests: counts, the log line, the observer and the recent past."""

import logging
import time
from collections import Counter, deque
from dataclasses import replace

from killcord.runtime.run import Run, Strand
from killcord.values.observer import Observer
from killcord.values.status import Outcome, Span

logger = logging.getLogger("killcord.request")

_REMEMBERED = 512


class Records:
    def __init__(self, observer: Observer) -> None:
        self.counts = Counter[str]()
        self.spans = deque[Span](maxlen=_REMEMBERED)
        self._observer = observer
        self._switched_off: set[str] = set()

    def _tell(self, method: str, *news: object) -> None:
        if method not in self._switched_off:
            try:
                getattr(self._observer, method)(*news)
            except Exception:
                self._switched_off.add(method)
                logger.exception("The observer's %s raised, and is not called again.", method)

    def output(self, strand: Strand, now: float) -> None:
        if strand.last_token_at is None:
            strand.first_token_at = now
            self._tell("first_token", now - strand.run.created_at)
        else:
            self._tell("gap", now - strand.last_token_at)
        strand.last_token_at = now

    def released(self, strand: Strand) -> None:
        now = time.monotonic()
        if not strand.cause and (cancelled_at := strand.job.token.set_at):
            self._tell("freed", now - cancelled_at)
        self.spans += spans_of(strand, now)

    def conclude(self, run: Run, outcome: Outcome, cause: str) -> None:
        """The first outcome stands. The log gets numbers and fixed words, never a user's text."""
        if run.outcome or run.ready is None:
            return
        run.outcome = outcome
        self.counts[outcome] += 1
        self._tell("ended", outcome, cause)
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


def spans_of(strand: Strand, released_at: float | None = None) -> list[Span]:
    job, seatings = strand.job, list(strand.job.seatings)
    spans = [
        Span(
            id=job.request_id,
            slot=seating.slot,
            started_at=seating.started_at,
            first_token_at=strand.first_token_at and max(strand.first_token_at, seating.started_at),
            cancelled_at=None,
            ended_at=seating.ended_at or released_at,
            outcome=None,
            prompt_tokens=job.sequence.prompt_length,
            cached_tokens=job.sequence.cached,
            generated_tokens=strand.generated,
        )
        for seating in seatings
    ]
    if spans:
        cancelled_at, outcome = (None, "finished") if strand.cause else (job.token.set_at, strand.run.outcome)
        spans[-1] = replace(spans[-1], cancelled_at=cancelled_at, outcome=outcome)
    return spans


def _reuse(run: Run) -> str:
    sequence = run.strands[0].job.sequence if run.strands else None
    if sequence is None or (report := sequence.report) is None:
        return "cached_tokens=0 cache=-"
    message = "-" if report.message is None else report.message
    where = f"at_token={report.token} at_message={message}"
    return f"cached_tokens={sequence.cached} cache={report.match} {where}"
