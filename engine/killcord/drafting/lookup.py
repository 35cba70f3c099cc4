"""Guesses how a sequence goes on from where its last tokens stood before: in its own tokens, in the caller's
prediction, or in earlier replies."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from killcord.drafting.odds import Kind, Support, lookup_kind
from killcord.values.sequence import Sequence, Tokens, common_length
from killcord.values.status import DraftSource

_TOKEN_BYTES = 4
_MATCHES = (3, 6, 12, 24)
_MOST_FOLLOWED = 4
_COPYING = 6  # tokens in a row from one place, after which a miss is taken for a change to a copy
_LONGEST_CHANGE = 32  # tokens put in or left out, after which a copy is still looked for nearby
_NAMESPACE_TOKENS, _HISTORY_TOKENS = 2**15, 2**20
_LEAST_CHARGE = 2**9  # tokens, for a namespace's name and bookkeeping
_BETWEEN_REPLIES = -1


class History:
    """The latest replies of each namespace. Those that were least recently used go first."""

    def __init__(self) -> None:
        self.tokens = 0
        self._replies = OrderedDict[str, bytes]()

    def of(self, namespace: str) -> bytes:
        return self._replies.get(namespace, b"")

    def add(self, sequence: Sequence) -> None:
        """With the end of its prompt, by which the next reply's start finds it."""
        reply = sequence.tokens[max(0, sequence.prompt_length - _MATCHES[-1]) :]
        before = self._take(sequence.namespace)
        added = np.append(reply, np.int32(_BETWEEN_REPLIES)).tobytes()
        kept = self._replies[sequence.namespace] = (before + added)[-_NAMESPACE_TOKENS * _TOKEN_BYTES :]
        self.tokens += _charge(kept)
        while self.tokens > _HISTORY_TOKENS:
            self._take(next(iter(self._replies)))

    def _take(self, namespace: str) -> bytes:
        replies = self._replies.pop(namespace, b"")
        self.tokens -= _charge(replies) if replies else 0
        return replies


def _charge(replies: bytes) -> int:
    return len(replies) // _TOKEN_BYTES + _LEAST_CHARGE


class _Place(NamedTuple):
    """The sequence's next token is expected `at` this index. `trust` is about how many before it agree."""

    trust: int
    text: int
    at: int


class _Miss(NamedTuple):
    place: _Place
    length: int  # of the sequence before the token that differed


class Lookup:
    """Follows one sequence through the texts that it may be copying."""

    def __init__(self, sequence: Sequence, history: bytes) -> None:
        prediction = sequence.prediction.tobytes()
        # Of two equally good places, that in the later text leads.
        texts: dict[DraftSource, bytes | bytearray] = {
            "context": sequence.token_bytes,
            "history": history,
            "prediction": prediction,
        }
        self._sources = [source for source, text in texts.items() if text]
        self._bytes = [texts[source] for source in self._sources]
        self._tokens = [np.frombuffer(text, np.int32) for text in self._bytes]
        self._seen = sequence.prompt_length
        self._places = [_Place(2 * _COPYING, len(self._bytes) - 1, 0)] if prediction else []
        self._misses: list[_Miss] = []
        self._changed = set[int]()  # tokens that a copy had others in place of

    def guess(self, sequence: Sequence, most: int) -> tuple[DraftSource, Tokens, Iterator[Kind]] | None:
        self._follow(sequence)
        found = sorted([*self._places, *self._resumed(sequence), *self._searched(sequence)])
        self._places = sorted({place[1:]: place for place in found}.values(), reverse=True)[:_MOST_FOLLOWED]
        ahead = ((place, self._ahead(sequence, place, most)) for place in self._places)
        best = list(islice(((place, tokens) for place, tokens in ahead if len(tokens)), 2))
        if not best:
            return None
        (place, tokens), (second, its_tokens) = best[0], best[-1]
        witness = its_tokens if len(best) == 2 and 2 * second.trust >= place.trust else tokens[:0]
        return self._sources[place.text], tokens, self._kinds(place, tokens, witness)

    def _kinds(self, place: _Place, tokens: Tokens, witness: Tokens) -> Iterator[Kind]:
        """Where a second place goes on differently, the text is likely to vary."""
        agreed = common_length(tokens, witness)
        for index, token in enumerate(tokens.tolist()):
            support: Support = "seconded" if index < agreed else "alone"
            if index == agreed < len(witness) or (token in self._changed and index >= agreed):
                support = "doubted"
            yield lookup_kind(self._sources[place.text], place.trust + index, support)

    def _ahead(self, sequence: Sequence, place: _Place, most: int) -> Tokens:
        if not place.text:  # Where the guess runs into itself, it repeats.
            tokens = sequence.tokens[place.at : place.at + most]
            return np.resize(tokens, most) if len(tokens) < most else tokens
        tokens = self._tokens[place.text][place.at : place.at + most]
        return tokens[: int(np.append(tokens, _BETWEEN_REPLIES).argmin())]

    def _follow(self, sequence: Sequence) -> None:
        new, places, self._places = sequence.tokens[self._seen :], self._places, []
        for trust, text, at in places:
            agreed = common_length(self._tokens[text][at : at + len(new)], new)
            place = _Place(trust + agreed, text, at + agreed)
            if agreed == len(new):
                self._places.append(place)
            elif place.trust >= _COPYING:
                self._misses.append(_Miss(place, self._seen + agreed))
                if (trust, text, at) == places[0] and place.trust >= _MATCHES[-1]:
                    self._changed.update(self._tokens[text][place.at : place.at + 1].tolist())
        self._seen = sequence.length
        if self._misses:
            recent = [miss for miss in self._misses if sequence.length - miss.length <= _LONGEST_CHANGE]
            self._misses = sorted(recent, reverse=True)[:_MOST_FOLLOWED]

    def _resumed(self, sequence: Sequence) -> Iterator[_Place]:
        """After a changed word, a token or two tell that the copy goes on."""
        for (trust, text, at), length in self._misses:
            end = min(at + _LONGEST_CHANGE, self._end(sequence, text)) * _TOKEN_BYTES
            for count in (2, 1)[sequence.length - length < 2 :]:
                found = self._bytes[text].find(sequence.tokens[-count:].tobytes(), at * _TOKEN_BYTES, end)
                if found >= 0 and not found % _TOKEN_BYTES:
                    earned = min(trust, _MATCHES[-1]) // (1 if count == 2 else 2)
                    yield _Place(earned, text, found // _TOKEN_BYTES + count)
                    break

    def _searched(self, sequence: Sequence) -> Iterator[_Place]:
        """The latest two places of the longest match in each text."""
        for text, data in enumerate(self._bytes):
            end, longest = self._end(sequence, text) * _TOKEN_BYTES, None
            for count in _MATCHES:
                wanted = sequence.tokens[-count:].tobytes()
                found = data.rfind(wanted, 0, end) if count <= sequence.length else -1
                if found < 0 or found % _TOKEN_BYTES:
                    break
                longest, end = (count, wanted, found), found + len(wanted)
            if longest:
                count, wanted, found = longest
                for start in (found, data.rfind(wanted, 0, end - _TOKEN_BYTES)):
                    if start >= 0 and not start % _TOKEN_BYTES:
                        yield _Place(count, text, start // _TOKEN_BYTES + count)

    def _end(self, sequence: Sequence, text: int) -> int:
        """A match must have a token after it."""
        return (len(self._tokens[text]) if text else sequence.length) - 1
