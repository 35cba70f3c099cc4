"""Text with control markers <-> token ids."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

from killcord.backend.protocol import After, Marker, Tokenizer
from killcord.prompting.layout import Layout
from killcord.prompting.markers import Markers
from killcord.prompting.stretches import STRETCH, stretches
from killcord.values.errors import InvalidRequest

# Called between stretches of work with the number of tokens so far. It raises to stop the work.
Poll = Callable[[int], None]


class Encoding:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.markers = Markers(tokenizer.markers, template)
        self._tokenizer = tokenizer
        self._spellings = {marker.token: marker.text.encode() for marker in tokenizer.markers}

    def encode(self, text: str, poll: Poll, *, add_bos: bool = True, after: After = "nothing") -> Layout:
        bos = self._tokenizer.added_bos
        first = [bos] if add_bos and bos is not None and not self._begins_with(text, [bos]) else []
        layout = Layout(self._tokenizer.piece, first)
        for piece, ids in self._tokenised(self.markers.split(text), after):
            poll(len(layout.ids))
            layout.add(piece, ids)
        return layout

    def ids(self, text: str, *, markers: bool, add_special: bool) -> Sequence[int]:
        """Without `markers`, they are text. `add_special` adds what the model wants around a whole input."""
        first, last = self._tokenizer.wrapping() if add_special else ([], [])
        ids = array("i", [] if markers and self._begins_with(text, first) else first)
        for _, more in self._tokenised(self.markers.split(text) if markers else self.markers.plain(text)):
            ids.extend(more)
        ids.extend(last)
        return ids

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """With the markers spelled out."""
        return [
            self._spellings.get(token) or self._tokenizer.piece(token)
            for token in self.checked(ids, "tokens")
        ]

    def checked(self, ids: Iterable[int], field: str) -> list[int]:
        known, size = [], self._tokenizer.size
        interned: dict[int, int] = {}  # An int of its own costs four times its place in a list.
        for token in map(int, ids):
            if not 0 <= token < size:
                raise InvalidRequest(f"{field} has token id {token}; this model's are 0 to {size - 1}", field)
            known.append(interned.setdefault(token, token))
        return known

    def _begins_with(self, text: str, tokens: list[int]) -> bool:
        opening = next(self.markers.split(text[:STRETCH]), None)
        return isinstance(opening, Marker) and [opening.token] == tokens

    def _tokenised(
        self, parts: Iterable[Marker | str], after: After = "nothing"
    ) -> Iterator[tuple[Marker | str, Iterable[int]]]:
        for part in parts:
            if isinstance(part, Marker):
                yield part, (part.token,)
                after = "marker"
            else:
                yield from stretches(self._tokenizer, part, after)
                after = "text"
