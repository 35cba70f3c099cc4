"""A GGUF's vocabulary."""

import ctypes
from collections.abc import Collection, Sequence

import llama_cpp

from killcord.backend.protocol import After, Marker

_INVISIBLE = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _INVISIBLE | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
# Characters that merge with nothing, to take the space that a tokenizer puts before a text.
_LEAD = "\x01"
_UNIGRAM_LEAD = "\U0010fffd"  # Their normalisers drop control characters, but not those for private use.
# How a unigram vocabulary begins a run of one character depends on where it ends. It does not recurse,
# so it can take at once the most that an embedding model reads: 8,192 tokens of 16 characters.
_UNIGRAM_STRETCH = 2**17


class LlamaTokenizer:
    def __init__(self, vocab: llama_cpp.llama_vocab_p) -> None:
        self._vocab = vocab
        self._pieces: dict[int, bytes] = {}
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        attributes = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in range(self.size)]
        self.markers: Sequence[Marker] = [
            Marker(
                self._text(token),
                token,
                visible=not flags & _INVISIBLE,
                strips_left=bool(flags & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                strips_right=bool(flags & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
            )
            for token, flags in enumerate(attributes)
            if flags & _SPECIAL
        ]
        self.end_tokens: Collection[int] = frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(vocab, token)
        )
        bos = llama_cpp.llama_vocab_bos(vocab)
        self.added_bos: int | None = bos if bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab) else None
        self.bos_text = self._text(bos)
        self.eos_text = self._text(llama_cpp.llama_vocab_eos(vocab))

        # SentencePiece puts a space before the text and after each marker; BPE at most before the text.
        adds_space = b"".join(map(self.piece, self._tokenize("a"))) == b" a"
        kind = llama_cpp.llama_vocab_type(vocab)
        is_bpe, is_unigram = kind == llama_cpp.LLAMA_VOCAB_TYPE_BPE, kind == llama_cpp.LLAMA_VOCAB_TYPE_UGM
        self._unwanted_space = {"text", "marker" if is_bpe else "text"} if adds_space else set()
        self.stretch = _UNIGRAM_STRETCH if is_unigram else None
        self._lead = _UNIGRAM_LEAD if is_unigram else _LEAD
        self._lead_length = len(self._tokenize(self._lead)) if adds_space else 0

    def encode(self, text: str, after: After) -> list[int]:
        if after in self._unwanted_space:
            return self._tokenize(self._lead + text)[self._lead_length :]
        return self._tokenize(text)

    def piece(self, token: int) -> bytes:
        if (piece := self._pieces.get(token)) is None:
            size = -llama_cpp.llama_token_to_piece(self._vocab, token, b"", 0, 0, False)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self._vocab, token, buffer, size, 0, False)
            piece = self._pieces[token] = buffer.raw
        return piece

    def wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the model wants before and after a whole input, such as CLS and SEP."""
        plain, wrapped = self._tokenize("a"), self._tokenize("a", add_special=True)
        start = wrapped.index(plain[0])
        return wrapped[:start], wrapped[start + len(plain) :]

    def _tokenize(self, text: str, add_special: bool = False) -> list[int]:
        data = text.encode()
        # A token for each byte at worst, where a space may first become the three bytes of U+2581.
        # Rounded up, since ctypes takes longer to make an array type than a short text to tokenise.
        room = 1 << (3 * len(data) + 8).bit_length()
        tokens = (llama_cpp.llama_token * room)()
        count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, add_special, False)
        if count < 0:
            raise OverflowError(f"{len(data)} bytes of text made {-count} tokens")
        return tokens[:count]

    def _text(self, token: int) -> str:
        return (
            "" if token < 0 else llama_cpp.llama_vocab_get_text(self._vocab, token).decode(errors="replace")
        )
