"""A model's tokens as a grammar sees them. Markers that a reply may hold are ordinary text to it."""

import codecs
import re
from collections.abc import Collection
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from killcord.backend.protocol import Tokenizer
from killcord.grammar.protocol import Pieces
from killcord.values.errors import InvalidRequest


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, reply_markers: Collection[int], suppressed: Collection[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.suppressed = suppressed
        self._markers = {
            marker.text: marker.token
            for marker in tokenizer.markers
            if marker.token in reply_markers and marker.token not in tokenizer.end_tokens
        }
        texts = sorted(self._markers, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")

    @cached_property
    def pieces(self) -> Pieces:
        tokenizer = self.tokenizer
        if not tokenizer.end_tokens:
            raise InvalidRequest("this model has no end token, so no output can be enforced", "output")
        texts = [tokenizer.piece(token) for token in range(tokenizer.size)]
        for text, token in self._markers.items():
            texts[token] = text.encode()
        for token in (*self.suppressed, *tokenizer.end_tokens):
            texts[token] = b""
        return Pieces(texts, sorted(tokenizer.end_tokens))

    def ending_alike(self, token: int, previous: int) -> NDArray[np.bool_] | None:
        """If the token would end a string or a number, which tokens do so too."""
        first, after_digit = self.pieces.texts[token][:1], self.pieces.texts[previous][-1:].isdigit()
        if first == b'"':
            return self._quotes
        return self._delimiters if after_digit and self._delimiters[token] else None

    @cached_property
    def _quotes(self) -> NDArray[np.bool_]:
        return np.array([text.startswith(b'"') for text in self.pieces.texts])

    @cached_property
    def _delimiters(self) -> NDArray[np.bool_]:
        return np.array([text.startswith((b",", b"}", b"]", b" ", b"\n")) for text in self.pieces.texts])

    def spell(self, data: bytes) -> list[int]:
        """The usual tokens for as much of the start of `data` as they give exactly.

        A tokenizer may change text, as SentencePiece makes a space of U+2581, and takes no half characters.
        """
        tokens, at = list[int](), 0
        for part in filter(None, self._splitter.split(codecs.utf_8_decode(data, "ignore")[0])):
            for token in (
                [self._markers[part]] if part in self._markers else self.tokenizer.encode(part, "text")
            ):
                if not ((piece := self.pieces.texts[token]) and data.startswith(piece, at)):
                    return tokens
                tokens.append(token)
                at += len(piece)
        return tokens
