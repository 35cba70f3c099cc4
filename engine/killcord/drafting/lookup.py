"""Guesses how a sequence goes on from where its last tokens stood before: in its own tokens, in the caller's
prediction, or in earlier replies."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from killcord.drafting.history import BETWEEN_REPLIES
from killcord.drafting.odds import Kind, Support, lookup_kind
from killcord.values.sequence import Sequence, Tokens, common_length
from killcord.values.status import DraftSource

_TOKEN_BYTES = 4
_MATCHES = (3, 6, 12, 24)
_MOST_FOLLOWED = 4
_COPYING = 6  # tokens in a row from one place, after which a miss is taken for a change to a copy
_SETTLED = 4  # tokens in a row, after which a copy has surely gone on
_LONGEST_CHANGE = 32  # tokens put in or left out, after which a copy is still looked for nearby
_LONGEST_REPEATED = 8  # tokens of a change that may be made again, such as a new name
_REVISED_TOKENS = 4096


@dataclass(eq=False)
class _Corpus:
    source: DraftSource
    data: bytes | bytearray
    revisions: Collection[int] = ()  # where a change that the reply has made once is made again

    def __post_init__(self) -> None:
        self.tokens = np.frombuffer(self.data, np.int32)


class _Cursor(NamedTuple):
    """The sequence's next token is expected `at` this index. Of the tokens before it, `run` agree. Its
    `trust` is more where it goes on with a copy after a change."""

    trust: int
    text: _Corpus
    at: int
    run: int


class _Miss(NamedTuple):
    place: _Cursor
    length: int  # of the sequence before the token that differed


class Lookup:
    """Follows one sequence through the texts that it may be copying."""

    def __init__(self, sequence: Sequence, history: bytes) -> None:
        self._own = _Corpus("context", sequence.token_bytes)
        prediction = _Corpus("prediction", sequence.prediction.tobytes())
        self._texts = [text for text in (self._own, _Corpus("history", history), prediction) if text.data]
        self._seen = sequence.prompt_length
        self._places = [_Cursor(2 * _COPYING, prediction, 0, 0)] if prediction.data else []
        self._misses: list[_Miss] = []
        self._changed = set[int]()  # tokens that a copy had others in place of

    def guess(self, sequence: Sequence, most: int) -> tuple[DraftSource, Tokens, Iterator[Kind]] | None:
        self._follow(sequence)
        found = sorted([*self._places, *self._resumed(sequence), *self._searched(sequence)], key=_rank)
        distinct = {(place.text, place.at): place for place in found}.values()
        self._places = sorted(distinct, key=_rank, reverse=True)[:_MOST_FOLLOWED]
        ahead = ((place, self._ahead(sequence, place, most)) for place in self._places)
        best = list(islice(((place, tokens) for place, tokens in ahead if len(tokens)), 2))
        if not best:
            return None
        (place, tokens), (second, its_tokens) = best[0], best[-1]
        witness = its_tokens if len(best) == 2 and 2 * second.trust >= place.trust else tokens[:0]
        return place.text.source, tokens, self._kinds(place, tokens, witness)

    def _kinds(self, place: _Cursor, tokens: Tokens, witness: Tokens) -> Iterator[Kind]:
        """Where a second place goes on differently, the text is likely to vary."""
        agreed = common_length(tokens, witness)
        for index, token in enumerate(tokens.tolist()):
            support: Support = "seconded" if index < agreed else "alone"
            if place.at + index in place.text.revisions:
                support = "revised"
            elif index == agreed < len(witness) or (token in self._changed and not place.text.revisions):
                support = "doubted"
            elif place.run + index < min(place.trust, _SETTLED):
                support = "resumed"
            yield lookup_kind(place.text.source, place.trust + index, support)

    def _ahead(self, sequence: Sequence, place: _Cursor, most: int) -> Tokens:
        if place.text is self._own:  # Where the guess runs into itself, it repeats.
            tokens = sequence.tokens[place.at : place.at + most]
            return np.resize(tokens, most) if len(tokens) < most else tokens
        tokens = place.text.tokens[place.at : place.at + most]
        return tokens[: int(np.append(tokens, BETWEEN_REPLIES).argmin())]

    def _follow(self, sequence: Sequence) -> None:
        new, places, self._places = sequence.tokens[self._seen :], self._places, []
        for index, (trust, text, at, run) in enumerate(places):
            agreed = common_length(text.tokens[at : at + len(new)], new)
            place = _Cursor(trust + agreed, text, at + agreed, run + agreed)
            if agreed == len(new):
                self._places.append(place)
            elif place.trust >= _COPYING:
                self._misses.append(_Miss(place, self._seen + agreed))
                if not index and place.trust >= _MATCHES[-1]:
                    self._changed.update(text.tokens[place.at : place.at + 1].tolist())
        self._seen = sequence.length
        if self._misses:
            recent = [miss for miss in self._misses if sequence.length - miss.length <= _LONGEST_CHANGE]
            self._misses = sorted(recent, key=attrgetter("place.trust"), reverse=True)[:_MOST_FOLLOWED]

    def _resumed(self, sequence: Sequence) -> Iterator[_Cursor]:
        """After a changed word, a token or two tell that the copy goes on."""
        for miss in list(self._misses):
            (trust, text, at, run), since = miss.place, sequence.tokens[miss.length :]
            end = min(at + _LONGEST_CHANGE, self._end(sequence, text)) * _TOKEN_BYTES
            for count in (2, 1)[len(since) < 2 :]:
                found = text.data.find(since[-count:].tobytes(), at * _TOKEN_BYTES, end)
                if found >= 0 and not found % _TOKEN_BYTES:
                    earned = min(max(run, trust // 2), _MATCHES[-1]) // (1 if count == 2 else 2)
                    yield (place := _Cursor(earned, text, found // _TOKEN_BYTES + count, count))
                    if count == 2 and text.source != "history":
                        self._misses.remove(miss)
                        yield from self._revised(sequence, place, text.tokens[at : place.at], since)
                    break

    def _revised(self, sequence: Sequence, place: _Cursor, old: Tokens, new: Tokens) -> Iterator[_Cursor]:
        """The rest of the text, if it has the same words again, with them changed in the same way."""
        unchanged = min(common_length(old[::-1], new[::-1]), len(old) - 1, len(new) - 1)
        old, new = old[: len(old) - unchanged], new[: len(new) - unchanged]
        rest = place.text.tokens[
            place.at : min(place.at + _REVISED_TOKENS, self._end(sequence, place.text) + 1)
        ]
        if max(len(old), len(new)) > min(_LONGEST_REPEATED, len(rest)):
            return
        parts, revisions, end = [], set[int](), 0
        for start in np.flatnonzero((sliding_window_view(rest, len(old)) == old).all(axis=1)).tolist():
            if start >= end:
                revisions.add(start + len(revisions) * (len(new) - len(old)))
                parts += [rest[end:start], new]
                end = start + len(old)
        if parts:
            text = _Corpus(place.text.source, np.concatenate([*parts, rest[end:]]).tobytes(), revisions)
            yield _Cursor(place.trust + 1, text, 0, place.run)

    def _searched(self, sequence: Sequence) -> Iterator[_Cursor]:
        """The latest two places of the longest match in each text."""
        for text in self._texts:
            end, longest = self._end(sequence, text) * _TOKEN_BYTES, None
            # Every earlier reply has the same opening of the template before it, which says nothing.
            most = sequence.generated + _MATCHES[0] if text.source == "history" else sequence.length
            for count in _MATCHES:
                wanted = sequence.tokens[-count:].tobytes()
                found = text.data.rfind(wanted, 0, end) if count <= most else -1
                if found < 0 or found % _TOKEN_BYTES:
                    break
                longest, end = (count, wanted, found), found + len(wanted)
            if longest:
                count, wanted, found = longest
                for start in (found, text.data.rfind(wanted, 0, end - _TOKEN_BYTES)):
                    if start >= 0 and not start % _TOKEN_BYTES:
                        yield _Cursor(count, text, start // _TOKEN_BYTES + count, count)

    def _end(self, sequence: Sequence, text: _Corpus) -> int:
        """A match must have a token after it."""
        return (sequence.length if text is self._own else len(text.tokens)) - 1


def _rank(place: _Cursor) -> tuple[int, int, int]:
    """Of equally good places, the caller's prediction leads, and then the latest."""
    return place.trust, ("context", "history", "prediction").index(place.text.source), place.at
