"""A model with a proposer: a second, smaller one whose memory follows its own, and so the prefix cache."""

import logging
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from killcord.backend.protocol import (
    Backend,
    Chunk,
    Inquiry,
    Logits,
    Proposal,
    Rows,
    StepInterrupted,
)
from killcord.values.status import DraftSource

logger = logging.getLogger("killcord.worker")

_TRAILER = struct.Struct("qqq")  # the span of positions that the proposer's part covers, and its size


@dataclass(slots=True)
class Followed:
    """The proposer has the cells of a sequence from `first` to `held`."""

    first: int = 0
    held: int = 0
    has_state: bool = True  # without which it only keeps the cells for later forks


@dataclass(frozen=True, slots=True)
class ProposersPart:
    """The proposer's share of saved cells or of a state."""

    start: int = 0
    end: int = 0
    data: bytes = b""


_Followed = TypeVar("_Followed", bound=Followed)
_Backend = TypeVar("_Backend", bound=Backend)


class Proposer(ABC, Generic[_Backend, _Followed]):
    """It may lag behind or lack a sequence altogether. That makes guesses slower or worse, and no more."""

    source: DraftSource

    def __init__(self, backend: _Backend, vocabulary: int, cost: float) -> None:
        """`vocabulary` is the size of the model's."""
        self.backend = backend
        self.vocabulary = min(vocabulary, backend.tokenizer.size)
        self.cost = cost
        self.has_states = backend.info.needs_checkpoints
        self._sequences: dict[int, _Followed] = {}

    @abstractmethod
    def observe(self, chunks: Sequence[Chunk]) -> None:
        """The model has just computed these."""

    @abstractmethod
    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]: ...

    @abstractmethod
    def _start(self, first: int, held: int, source: _Followed | None) -> _Followed: ...

    def fork(self, source: int, target: int, length: int, state: ProposersPart | None) -> None:
        """`state` is None if the model needs none, and empty if the target is only to keep cells."""
        if not (followed := self._sequences.get(source)) or min(length, followed.held) <= followed.first:
            return
        held, saved = min(length, followed.held), None
        if self.has_states:
            if state and state.data and state.end <= held:
                held, saved = state.end, state.data
            elif state is None and followed.has_state and held == followed.held:
                saved = self.backend.save(source)
            elif state is None:
                return
        self.backend.fork(source, target, held, saved)
        forked = self._sequences[target] = self._start(followed.first, held, followed)
        forked.has_state = bool(saved) or not self.has_states

    def save(self, sequence_id: int) -> ProposersPart:
        followed = self._sequences.get(sequence_id)
        if self.has_states and followed and followed.held and followed.has_state:
            return ProposersPart(0, followed.held, self.backend.save(sequence_id))
        return ProposersPart()

    def restore(self, sequence_id: int, state: ProposersPart) -> None:
        if state.data and (followed := self._sequences.get(sequence_id)) and followed.held == state.end:
            self.backend.restore(sequence_id, state.data)
            followed.has_state = True

    def export_cells(self, sequence_id: int, start: int, end: int) -> ProposersPart:
        followed = self._sequences.get(sequence_id)
        if not followed or (followed.has_state and self.has_states):
            return ProposersPart()
        start, end = max(start, followed.first), min(end, followed.held)
        return (
            ProposersPart(start, end, self.backend.export_cells(sequence_id, start, end))
            if start < end
            else ProposersPart()
        )

    def import_cells(self, sequence_id: int, cells: ProposersPart, end: int) -> None:
        followed = self._sequences.get(sequence_id) or self._start(0, 0, None)
        if followed.held == cells.start < (end := min(end, cells.end)):
            self.backend.import_cells(sequence_id, cells.data, end)
            followed = self._sequences[sequence_id] = self._start(followed.first, end, None)
            followed.has_state = not self.has_states

    def forget(self, sequence_id: int) -> None:
        if self._sequences.pop(sequence_id, None):
            self.backend.forget(sequence_id)

    def clear(self) -> None:
        self._sequences.clear()
        self.backend.clear()


def extend(proposal: Proposal, inquiry: Inquiry, logits: Logits) -> bool:
    """Add the likeliest token, and say whether another is wanted."""
    token = int(logits.argmax())
    probability = float(np.nan_to_num(1 / np.exp(logits - logits[token]).sum()))
    proposal.tokens.append(token)
    proposal.probabilities.append(probability)
    return len(proposal.tokens) < inquiry.most and probability >= inquiry.least_probability


class ProposingBackend:
    """Saved cells and states are the model's, then the proposer's, then a trailer."""

    def __init__(self, model: Backend, proposer: Proposer[_Backend, _Followed]) -> None:
        assert model.info.drafts
        traits = replace(model.info.drafts, proposer=proposer.source, proposer_cost=proposer.cost)
        self.info = replace(model.info, drafts=traits)
        self.tokenizer = model.tokenizer
        self._model = model
        self._proposer = proposer

    def step(self, chunks: Sequence[Chunk]) -> Logits:
        logits = self._model.step(chunks)
        with self._expendable():
            self._proposer.observe(chunks)
        return logits

    def shortlist(self, chunks: Sequence[Chunk]) -> Rows:
        rows = self._model.shortlist(chunks)
        with self._expendable():
            self._proposer.observe(chunks)
        return rows

    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]:
        with self._expendable():
            return self._proposer.propose(inquiries, must_stop)
        return [Proposal([], [], None) for _ in inquiries]

    def fork(self, source: int, target: int, length: int, state: bytes | None) -> None:
        own, part = self._split_state(state) if state else (None, ProposersPart())
        self._model.fork(source, target, length, own)
        with self._expendable():
            self._proposer.fork(source, target, length, part if self.info.needs_checkpoints else None)

    def save(self, sequence_id: int) -> bytes:
        own = self._model.save(sequence_id)
        return _joined(own, self._proposer.save(sequence_id)) if self._proposer.has_states else own

    def restore(self, sequence_id: int, state: bytes) -> None:
        own, part = self._split_state(state)
        self._model.restore(sequence_id, own)
        with self._expendable():
            self._proposer.restore(sequence_id, part)

    def export_cells(self, sequence_id: int, start: int, end: int) -> bytes:
        own = self._model.export_cells(sequence_id, start, end)
        return _joined(own, self._proposer.export_cells(sequence_id, start, end))

    def import_cells(self, sequence_id: int, cells: bytes, end: int) -> None:
        own, part = _split(cells)
        self._model.import_cells(sequence_id, own, end)
        with self._expendable():
            self._proposer.import_cells(sequence_id, part, end)

    def identity(self) -> bytes:
        return self._model.identity() + self._proposer.source.encode() + self._proposer.backend.identity()

    def cut(self, sequence_id: int, length: int) -> None:
        self._model.cut(sequence_id, length)

    def rewind(self, sequence_id: int, length: int, mark: int) -> None:
        self._model.rewind(sequence_id, length, mark)

    def forget(self, sequence_id: int) -> None:
        self._model.forget(sequence_id)
        self._proposer.forget(sequence_id)

    def clear(self) -> None:
        self._model.clear()
        self._proposer.clear()

    def set_interrupt(self, interrupt: bool) -> None:
        self._model.set_interrupt(interrupt)
        if self._proposer.backend.info.interruptible:
            self._proposer.backend.set_interrupt(interrupt)

    def close(self) -> None:
        self._proposer.backend.close()
        self._model.close()

    def _split_state(self, state: bytes) -> tuple[bytes, ProposersPart]:
        """A state can be hundreds of megabytes, so it gets no trailer for a proposer that has none."""
        return _split(state) if self._proposer.has_states else (state, ProposersPart())

    @contextmanager
    def _expendable(self) -> Iterator[None]:
        """The proposer's pool can overflow, since it shares no cells that it computed late."""
        try:
            yield
        except StepInterrupted:
            pass
        except RuntimeError as error:
            logger.info("The proposer starts over: %s", error)
            self._proposer.clear()


def _joined(own: bytes, part: ProposersPart) -> bytes:
    return b"".join([own, part.data, _TRAILER.pack(part.start, part.end, len(part.data))])


def _split(data: bytes) -> tuple[bytes, ProposersPart]:
    start, end, size = _TRAILER.unpack_from(data, until := len(data) - _TRAILER.size)
    return data[: until - size], ProposersPart(start, end, data[until - size : until])
