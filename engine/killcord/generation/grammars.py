"""Compiles grammars for one vocabulary, and keeps the latest. Used from the tokenising threads."""

import re
import threading
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from killcord.backend.protocol import Tokenizer
from killcord.chat.encoding import STRETCH
from killcord.chat.lark import complaint
from killcord.errors import InvalidRequest

_KEPT = 32


class _Vocabulary:
    """Our tokenizer as llguidance wants it. Markers that a reply may hold are ordinary text to it."""

    def __init__(self, tokenizer: Tokenizer, reply_markers: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._markers = {
            marker.text: marker.token
            for marker in tokenizer.markers
            if marker.token in reply_markers and marker.token not in tokenizer.end_tokens
        }
        texts = sorted(self._markers, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]
        for text, token in self._markers.items():
            self.tokens[token] = text.encode()
        silent = {token for token, piece in enumerate(self.tokens) if not piece}
        self.special_token_ids = sorted(silent | set(tokenizer.end_tokens))
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self.eos_token_id = min(tokenizer.end_tokens)
        self.bos_token_id = None

    def __call__(self, data: bytes) -> list[int]:
        ids = []
        for part in self._splitter.split(data.decode()):
            if part in self._markers:
                ids.append(self._markers[part])
                continue
            for start in range(0, len(part), STRETCH):
                ids += self._exactly(part[start : start + STRETCH])
        return ids

    def _exactly(self, text: str) -> list[int]:
        """A tokenizer may change the text, as SentencePiece makes a space of U+2581. Bytes do not."""
        ids, data = self._tokenizer.encode(text, "text"), text.encode()
        if b"".join(self.tokens[token] for token in ids) == data or not self._bytes.keys() >= set(data):
            return ids
        return [self._bytes[byte] for byte in data]


class Grammars:
    def __init__(self, tokenizer: Tokenizer, reply_markers: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._reply_markers = reply_markers
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None
        self.compiled = lru_cache(_KEPT)(self._compile)  # each choice takes a copy of the result

    def clear(self) -> None:
        self.compiled.cache_clear()
        self._built = None

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InvalidRequest(
                f"the output cannot be enforced: {complaint(matcher.get_error().splitlines()[0])}", "output"
            )
        return matcher

    def _vocabulary(self) -> LLTokenizer:
        """Built on first use, since it takes about a second for a large vocabulary."""
        with self._lock:
            if self._built is None:
                if not self._tokenizer.end_tokens:
                    raise InvalidRequest(
                        "this model has no end token, so no output can be enforced", "output"
                    )
                wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer, self._reply_markers))
                self._built = LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.end_tokens))
            return self._built
