"""Multi-token prediction: a head of the model that guesses from its hidden state and its latest token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from killcord.backend.following import Followed, Proposer, ProposersPart, extend
from killcord.backend.llama.context import LlamaBackend
from killcord.backend.protocol import Chunk, Inquiry, Logits, Proposal
from killcord.values.sequence import NO_TOKENS, Tokens, common_length

_MOST_WAITING = 64  # tokens of a reply, before the head computes them although it was not asked
_KEPT_STATES = 8


@dataclass(slots=True)
class _Fed(Followed):
    """The head's cell for a token is made of that token and of the model's hidden state before it.

    Tokens after `held` wait with those states, and one more state. Wrong guesses may be among them.
    """

    tokens: Tokens = field(default_factory=lambda: NO_TOKENS)
    states: list[Logits] = field(default_factory=list)
    earlier: dict[int, Logits] = field(default_factory=dict)  # before where a later prompt may go on from

    def drop(self, count: int) -> None:
        self.held, self.tokens, self.states = self.held + count, self.tokens[count:], self.states[count:]
        self.states[0] = self.states[0].copy()  # or it would keep its whole batch

    def remember_state(self) -> None:
        self.earlier[self.held] = self.states[0]
        if len(self.earlier) > _KEPT_STATES:
            del self.earlier[next(iter(self.earlier))]


class MtpHead(Proposer[LlamaBackend, _Fed]):
    """Its cells cannot be made without the model, so it sees every step."""

    source = "mtp"
    _stride = 1  # positions from one guess to the next

    def __init__(self, backend: LlamaBackend, model: LlamaBackend, cost: float) -> None:
        super().__init__(backend, model.tokenizer.size, cost)
        self._model = model
        self._no_state = np.zeros(model.state_width, np.float32)
        model.keep_hidden_states(of_all_tokens=True)
        backend.keep_hidden_states(of_all_tokens=False)

    def observe(self, chunks: Sequence[Chunk]) -> None:
        states, end, due = self._model.hidden_states(sum(len(chunk.tokens) for chunk in chunks)), 0, {}
        for chunk in chunks:
            end += len(chunk.tokens)
            if chunk.sequence_id < self._model.info.sequence_ids:
                fed = self._add(chunk, states[end - len(chunk.tokens) : end])
                if chunk.start < chunk.prompt_length:
                    due[chunk.sequence_id] = chunk.start + len(chunk.tokens)
                elif chunk.start - fed.held >= _MOST_WAITING:
                    due[chunk.sequence_id] = chunk.start
        self._take_in(due)
        for chunk in chunks:
            if chunk.sequence_id in due and chunk.start < chunk.prompt_length:
                self._sequences[chunk.sequence_id].remember_state()

    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]:
        """Waiting tokens get a batch of their own: from a mixed one, some heads give the wrong states."""
        proposals = {it.sequence_id: Proposal([], [], len(it.tokens)) for it in inquiries}
        asked = {it.sequence_id: it for it in inquiries if self._can_answer(it)}
        self._take_in({its_id: len(it.tokens) - 1 for its_id, it in asked.items()})
        chunks = [Chunk(its_id, len(it.tokens) - 1, it.tokens[-1:], 1, 0) for its_id, it in asked.items()]
        states = [self._sequences[its_id].states[0] for its_id in asked]
        while chunks and not must_stop():
            rows = self.backend.step(chunks, np.stack(states))
            results = zip(chunks, rows, self.backend.hidden_states(len(rows)), strict=True)
            chunks, states = [], []
            for (its_id, start, *_), row, state in results:
                if extend(proposal := proposals[its_id], asked[its_id], row):
                    token = np.array(proposal.tokens[-1:], np.int32)
                    chunks.append(Chunk(its_id, start + self._stride, token, 1, 0))
                    states.append(state)
        for its_id in asked:
            self.backend.cut(its_id, self._sequences[its_id].held)
        return list(proposals.values())

    def fork(self, source: int, target: int, length: int, state: ProposersPart | None) -> None:
        if fed := self._sequences.get(source):
            self._take_in({source: min(length, fed.held + len(fed.tokens))})
        super().fork(source, target, length, state)

    def _add(self, chunk: Chunk, states: Logits) -> _Fed:
        fed = self._sequences.get(chunk.sequence_id)
        if not fed or chunk.start > fed.held + len(fed.tokens):  # It goes on without the earlier cells.
            self.forget(chunk.sequence_id)
            fed = self._sequences[chunk.sequence_id] = self._start(chunk.start, chunk.start, None)
        # After a rewind the model computes tokens again that the head already has.
        kept, known = max(0, chunk.start - fed.held), max(0, fed.held - chunk.start)
        fed.tokens = np.concatenate([fed.tokens[:kept], chunk.tokens[known:]])
        fed.states[kept + 1 :] = states[known:]
        return fed

    def _take_in(self, ends: dict[int, int]) -> None:
        """Each sequence's waiting tokens, up to its end."""
        while left := {
            i: end - self._sequences[i].held for i, end in ends.items() if end > self._sequences[i].held
        }:
            chunks, room = [], self.backend.info.max_batch
            for sequence_id, count in left.items():
                if count := min(count, room):
                    fed, room = self._sequences[sequence_id], room - count
                    chunks.append(Chunk(sequence_id, fed.held, fed.tokens[:count], 0, 0))
            self._compute(chunks)
            for chunk in chunks:
                self._sequences[chunk.sequence_id].drop(len(chunk.tokens))

    def _compute(self, chunks: list[Chunk]) -> None:
        states = [row for c in chunks for row in self._sequences[c.sequence_id].states[: len(c.tokens)]]
        self.backend.step(chunks, np.stack(states))

    def _can_answer(self, inquiry: Inquiry) -> bool:
        """Not if a grammar has forced tokens that the model is yet to compute."""
        fed = self._sequences.get(inquiry.sequence_id)
        return bool(
            fed
            and fed.held + common_length(fed.tokens, inquiry.tokens[fed.held :]) >= len(inquiry.tokens) - 1
        )

    def _start(self, first: int, held: int, source: _Fed | None) -> _Fed:
        earlier = {at: state for at, state in source.earlier.items() if at <= held} if source else {}
        state = source.states[0] if source and source.held == held else earlier.get(held, self._no_state)
        return _Fed(first, held, states=[state], earlier=earlier)


class SharingMtpHead(MtpHead):
    """Gemma 4's reads the model's own cells and has none, so all its guesses stand at one position."""

    _stride = 0

    def export_cells(self, sequence_id: int, start: int, end: int) -> ProposersPart:
        return ProposersPart()

    def clear(self) -> None:
        self._sequences.clear()

    def _compute(self, chunks: list[Chunk]) -> None:
        pass

    def _can_answer(self, inquiry: Inquiry) -> bool:
        return inquiry.start == len(inquiry.tokens) - 1 and super()._can_answer(inquiry)
