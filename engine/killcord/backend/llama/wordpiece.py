"""Mends the places where llama.cpp's WordPiece differs from the one that BERT models were trained with.

Its accent stripping loses most of each Korean syllable and the vowel signs of Indian scripts, so models
are loaded with that turned off, and it is done here.
"""

import re
import string
import unicodedata
from itertools import groupby

import llama_cpp

from killcord.backend.llama.tokenizer import LlamaTokenizer
from killcord.backend.protocol import After

STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"

_DROPPED = re.compile("[\v\f\x85]")  # llama.cpp would end the word at them
_WORD_START = "\u2581"  # how the GGUF's vocabulary marks one, so no token has it inside
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


class WordPieceTokenizer(LlamaTokenizer):
    def __init__(self, vocab: llama_cpp.llama_vocab_p, strips_accents: bool, longest_word: int) -> None:
        super().__init__(vocab)
        self._strips_accents = strips_accents
        self._longest_word = longest_word
        self._suspect = re.compile(rf"(?<!\S)(\S{{{longest_word + 1},}}|\S*{_WORD_START}\S*)")
        self._unknown = [marker.token for marker in self.markers if marker.text in ("[UNK]", "<unk>")][:1]

    def encode(self, text: str, after: After) -> list[int]:
        text = _DROPPED.sub("", text)
        if self._strips_accents and not text.isascii():
            text = "".join(c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) != "Mn")
        ids: list[int] = []
        for index, part in enumerate(self._suspect.split(text)):
            if index % 2 == 0:
                ids += self._tokenize(part)
                continue
            for alone, characters in groupby(part, _stands_alone):
                word = "".join(characters)
                unknown = not alone and (len(word) > self._longest_word or _WORD_START in word)
                ids += self._unknown if unknown else self._tokenize(word)
        return ids


def _stands_alone(character: str) -> bool:
    is_punctuation = character in string.punctuation or unicodedata.category(character).startswith("P")
    return is_punctuation or _IDEOGRAPH.match(character) is not None
