"""Text with control markers <-> token ids."""

import re
from collections.abc import Callable, Iterable, Iterator

from killcord.backend.protocol import After, Marker, Tokenizer
from killcord.chat.layout import Layout
from killcord.chat.markers import Markers
from killcord.errors import InvalidRequest

# Called between stretches of work with the number of tokens so far. It raises to stop the work.
Poll = Callable[[int], None]

# Text is tokenised in stretches, so that the work can be given up half-way, and since some of
# llama.cpp's pre-tokenizers recurse once per character of a word and would overflow the stack.
STRETCH = 4096
# Places that pre-tokenizers split at anyway, the surest first.
_SEAMS = (re.compile(r"(?s).*[^\W\d_](?= \w)"), re.compile(r"(?s).*[^\W_](?=[\n,.:;\"()/+=、。，])"))  # noqa: RUF001


class Encoding:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.markers = Markers(tokenizer.markers, template)
        self._tokenizer = tokenizer
        self._spellings = {marker.token: marker.text.encode() for marker in tokenizer.markers}

    def encode(self, text: str, poll: Poll, *, add_bos: bool = True, after: After = "nothing") -> Layout:
        bos = self._tokenizer.added_bos if add_bos else None
        opening = next(self.markers.split(text[:STRETCH]), None)
        written = isinstance(opening, Marker) and opening.token == bos
        layout = Layout(self._tokenizer.piece, [] if bos is None or written else [bos])
        for part in self.markers.split(text):
            for piece in (part,) if isinstance(part, Marker) else _stretches(part):
                poll(len(layout.ids))
                if isinstance(piece, Marker):
                    layout.add(piece, [piece.token])
                    after = "marker"
                else:
                    layout.add(piece, self._tokenizer.encode(piece, after))
                    after = "text"
        return layout

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """With the markers spelled out."""
        return [
            self._spellings.get(token) or self._tokenizer.piece(token)
            for token in self.checked(ids, "tokens")
        ]

    def checked(self, ids: Iterable[int], field: str) -> list[int]:
        ids, size = list(map(int, ids)), self._tokenizer.size
        if (stray := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise InvalidRequest(f"{field} has token id {stray}; this model's are 0 to {size - 1}", field)
        return ids


def _stretches(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > STRETCH:
        seams = (seam.match(text, start, start + STRETCH) for seam in _SEAMS)
        end = next((found.end() for found in seams if found), start + STRETCH)
        yield text[start:end]
        start = end
    yield text[start:]
