"""The owner of one request, from its arrival to its outcome."""

import json
import secrets
import time
from dataclasses import dataclass, field

from killcord.backend.protocol import Logits
from killcord.decoding.assembly import Assembler
from killcord.decoding.decoder import Decode, Decoded, Decoder, decode_embedding
from killcord.decoding.guide import Guide
from killcord.decoding.sampler import Sampler
from killcord.grammar.pool import Lease
from killcord.grammar.vocabulary import Vocabulary
from killcord.prompting.prompts import Prepared
from killcord.runtime.job import Admitted
from killcord.values.events import Choice, Event, FinishCause, Result, merged
from killcord.values.requests import EmbeddingRequest, Request
from killcord.values.sequence import Sequence
from killcord.values.status import EngineInfo, Outcome

_LAG = 32  # events


@dataclass(eq=False, slots=True)
class Inbox:
    """What has arrived of one choice."""

    events: list[Event] = field(default_factory=list)
    updated_at: float | None = None
    _read: int = 0
    _merged: int = 0  # how many events there were when the unread ones were last merged

    def add(self, events: list[Event]) -> None:
        """A reader who lags gets deltas merged. It is done as they come, so that reading is quick."""
        self.events += events
        start = max(self._read, self._merged - 1)
        if len(self.events) - start > _LAG:
            self.events[start:] = merged(self.events[start:])
            self._merged = len(self.events)

    def read(self) -> list[Event]:
        fresh, lagged = self.events[self._read :], self._merged > self._read
        self._read += len(fresh)
        return list(merged(fresh)) if lagged else fresh


@dataclass(eq=False)
class RequestState:
    """The worker reads the arguments, which never change, and calls `begin`. All else is trio's."""

    index: int  # in its group
    id: str
    owner: str
    created_at: float
    request: Request
    prepared: Prepared
    lease: Lease | None
    info: EngineInfo
    vocabulary: Vocabulary

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.prepared.prompt.tokens)
        is_private = self.request.namespace is None
        self._namespace = (
            secrets.token_hex() if is_private else json.dumps([self.owner, self.request.namespace])
        )
        self.inboxes = [Inbox() for _ in range(self.request.n)]
        self.unfinished = self.request.n
        self.completion_tokens = 0
        self.vector: Logits | None = None
        self.admitted: Admitted | None = None
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.outcome: Outcome | None = None

    def begin(self, choice: int) -> tuple[Sequence, Decode]:
        request, prepared, info = self.request, self.prepared, self.info
        if isinstance(request, EmbeddingRequest):
            return Sequence(prepared.prompt, 0), decode_embedding

        limit = request.max_tokens or info.default_max_tokens
        cause: FinishCause = "max_tokens" if request.max_tokens else "default_cap"
        if limit > info.ctx - self.prompt_tokens:
            limit, cause = info.ctx - self.prompt_tokens, "context_full"
        sampling, tokenizer = info.sampling.of(request), self.vocabulary.tokenizer
        banned = (*self.vocabulary.suppressed, *(tokenizer.end_tokens if request.ignore_eos else ()))
        sampler = Sampler(request, sampling, choice, banned)
        seeded = request.seed is not None
        sequence = Sequence(
            prepared.prompt,
            limit,
            namespace=self._namespace,
            is_private=request.namespace is None,
            repeatable=seeded or sampling.temperature == 0,
            seeded=seeded,
            shortlist_suffices=not prepared.reasoning_limit and sampler.shortlist_suffices,
            # When a grammar answers would decide what is computed again.
            may_draft=not (seeded and self.lease),
            prediction=prepared.prediction,
        )
        assembler = Assembler(request, prepared, secrets.token_hex(12), choice, tokenizer, sequence)
        guide = None
        if self.lease or (prepared.expected and prepared.expected.bars_calls):
            skips = request.logprobs is None  # A token that is not sampled has no logprob.
            guide = Guide(choice, sampler, self.vocabulary, assembler, prepared, skips=skips)
            sequence.shortlist_suffices &= not guide.holds
        limits = prepared.reasoning_limit, tokenizer.end_tokens, cause
        return sequence, Decoder(sequence, sampler, guide, assembler, *limits).decode

    def take(self, choice: int, decoded: Decoded, made_at: float) -> None:
        self.inboxes[choice].add(decoded.events)
        self.inboxes[choice].updated_at = made_at
        self.first_token_at = self.first_token_at or made_at
        self.completion_tokens += len(decoded.tokens)
        self.unfinished -= bool(decoded.cause)
        self.vector = decoded.vector

    def result(self) -> Result:
        return Result(self.id, tuple(Choice(tuple(merged(inbox.events))) for inbox in self.inboxes))

    def log_fields(self) -> str:
        """Numbers and fixed words, never a user's text."""
        reuse, now = "cached_tokens=0 cache=-", time.monotonic()
        tier = (self.admitted and self.admitted.report.tier) or "-"
        if self.admitted:
            cached, report = self.admitted
            where = f"at_token={report.token} at_message={'-' if report.message is None else report.message}"
            reuse = f"cached_tokens={cached} cache={report.match} {where}"
        queue, first_token, total = (
            f"{1000 * (moment - self.created_at):.0f}" if moment else "-"
            for moment in (self.admitted_at or now, self.first_token_at, now)
        )
        return (
            f"prompt_tokens={self.prompt_tokens} completion_tokens={self.completion_tokens} {reuse} "
            f"queue_ms={queue} first_token_ms={first_token} total_ms={total} tier={tier}"
        )
