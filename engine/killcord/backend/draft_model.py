"""A small model that guesses a large one's tokens."""

from collections.abc import Callable, Sequence

import numpy as np

from killcord.backend.following import Followed, Proposer, extend
from killcord.backend.protocol import Backend, Chunk, Inquiry, Proposal
from killcord.values.sequence import Tokens

_NEAR = 32  # tokens that it may lag, and still guess in the same batch that takes them in
_MOST_CAUGHT_UP = 256  # tokens in one step


class DraftModel(Proposer[Backend, Followed]):
    """It takes in a reply only when it is asked about it, so that it costs nothing while it does not pay."""

    source = "model"

    def observe(self, chunks: Sequence[Chunk]) -> None:
        self._take_in([c for c in chunks if c.is_followed and c.start == self._of(c.sequence_id).held])

    def propose(self, inquiries: Sequence[Inquiry], must_stop: Callable[[], bool]) -> list[Proposal]:
        caught_up = self._catch_up(inquiries)
        while not must_stop() and self._catch_up([inquiry for inquiry in inquiries if inquiry.is_patient]):
            pass
        proposals = {
            inquiry.sequence_id: Proposal([], [], self._of(inquiry.sequence_id).held, caught_up)
            for inquiry in inquiries
        }
        chunks = self._first_chunks(inquiries)
        if chunks and not must_stop():
            self._guess(chunks, {inquiry.sequence_id: inquiry for inquiry in inquiries}, proposals, must_stop)
        return list(proposals.values())

    def _catch_up(self, inquiries: Sequence[Inquiry]) -> bool:
        chunks, room = [], min(_MOST_CAUGHT_UP, self.backend.info.max_batch)
        for sequence_id, start, tokens, *_ in inquiries:
            held = self._of(sequence_id).held
            if room and start - held > _NEAR:
                chunks.append(self._chunk(sequence_id, held, tokens[held : min(start, held + room)]))
                room -= len(chunks[-1].tokens)
        self._take_in(chunks)
        return bool(chunks)

    def _first_chunks(self, inquiries: Sequence[Inquiry]) -> list[Chunk]:
        """Of those that are near enough, and fit."""
        traits = self.backend.info.drafts
        assert traits
        marks = [None] * len(inquiries) if traits.rollback is None else list(traits.mark_ids)
        chunks, room = [], self.backend.info.max_batch
        for sequence_id, start, tokens, *_ in inquiries:
            held = self._of(sequence_id).held
            if marks and start - held <= _NEAR and len(tokens) - held <= room:
                chunks.append(self._chunk(sequence_id, held, tokens[held:], 1)._replace(mark=marks.pop()))
                room -= len(tokens) - held
        return chunks

    def _guess(
        self,
        first: list[Chunk],
        inquiries: dict[int, Inquiry],
        proposals: dict[int, Proposal],
        must_stop: Callable[[], bool],
    ) -> None:
        chunks, rows = first, self.backend.step(first)  # If it is interrupted, there is nothing to take back.
        try:
            while True:
                chunks = [
                    self._chunk(
                        its_id, start + len(tokens), np.array(proposals[its_id].tokens[-1:], np.int32), 1
                    )
                    for (its_id, start, tokens, *_), row in zip(
                        chunks, rows[:, : self.vocabulary], strict=True
                    )
                    if extend(proposals[its_id], inquiries[its_id], row)
                ]
                if not chunks or must_stop():
                    break
                rows = self.backend.step(chunks)
        finally:
            for chunk in first:
                self._take_back(chunk, inquiries[chunk.sequence_id].start)

    def _take_back(self, chunk: Chunk, start: int) -> None:
        if chunk.mark is None:  # A window may have lost its oldest cells meanwhile, which guesses can bear.
            self.backend.cut(chunk.sequence_id, start)
            self._of(chunk.sequence_id).held = start
        else:
            self.backend.rewind(chunk.sequence_id, chunk.start, chunk.mark)
            self.backend.forget(chunk.mark)

    def _take_in(self, chunks: Sequence[Chunk]) -> None:
        if chunks:
            self.backend.step([self._chunk(chunk.sequence_id, chunk.start, chunk.tokens) for chunk in chunks])
            for chunk in chunks:
                self._of(chunk.sequence_id).held += len(chunk.tokens)

    def _chunk(self, sequence_id: int, start: int, tokens: Tokens, outputs: int = 0) -> Chunk:
        """The model's vocabulary may have some tokens more."""
        return Chunk(sequence_id, start, np.minimum(tokens, self.vocabulary - 1), outputs, 0)

    def _of(self, sequence_id: int) -> Followed:
        if (followed := self._sequences.get(sequence_id)) and not followed.has_state:
            self.forget(sequence_id)
        return self._sequences.setdefault(sequence_id, Followed())

    def _start(self, first: int, held: int, source: Followed | None) -> Followed:
        return Followed(first, held)
