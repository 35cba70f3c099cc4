"""A small vocabulary of each kind that llama.cpp has, as a GGUF without weights."""

import string
from contextlib import closing

import numpy as np
from gguf import GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode

CHINESE = ["我们", "中国", "发展", "的", "是", "国家"]
THAI = ["ภาษา", "ไทย", "การ", "น้ำ"]
VISIBLE = "<think>"

_CONTROL = ["<unk>", "<s>", "</s>"]
_CHARACTERS = sorted({*string.ascii_letters, *string.digits, *string.punctuation, *"".join(CHINESE + THAI)})
_WORDS = [
    *(*CHINESE, *THAI, " the", "ab", "bc", "abc"),
    *(character * 6 for character in "a -"),
    *(f"{number:03}" for number in range(0, 1000, 3)),
]


def _beginnings(words):
    return list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))


def _bpe(writer):
    spelled = bytes_to_unicode()
    merged = _beginnings("".join(spelled[byte] for byte in word.encode()) for word in _WORDS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_merges([f"{token[:-1]} {token[-1]}" for token in reversed(merged)])
    return [*spelled.values(), *merged]


def _pieces(writer, model, more=()):
    pieces = [*more, *(piece.replace(" ", "▁") for piece in [" ", *_CHARACTERS, *_beginnings(_WORDS)])]
    writer.add_tokenizer_model(model)
    writer.add_add_space_prefix(True)
    writer.add_token_scores([-5 - at % 7 / 8 for at in range(len(_CONTROL) + 1 + len(pieces))])
    return pieces


def _sentencepiece(writer):
    return _pieces(writer, "llama", [f"<0x{byte:02X}>" for byte in range(256)])


def _unigram(writer, merges_spaces):
    # A double-array trie that maps U+0001 to nothing, as the real normalisers do control characters.
    trie = np.zeros(512, "<u4")
    trie[0], trie[257], trie[258] = 256 << 10, 3 << 10 | 1 << 8 | 1, 1 << 31
    writer.add_precompiled_charsmap(trie.nbytes.to_bytes(4, "little") + trie.tobytes() + b"\0")
    writer.add_remove_extra_whitespaces(merges_spaces)
    return _pieces(writer, "t5")


def _wordpiece(writer):
    writer.add_tokenizer_model("bert")
    writer.add_sep_token_id(2)
    pieces = [piece for piece in _CHARACTERS + _beginnings(_WORDS) if " " not in piece]
    return [*pieces, *("▁" + piece for piece in pieces)]


KINDS = {
    "BPE": _bpe,
    "SentencePiece": _sentencepiece,
    "WordPiece": _wordpiece,
    "unigram": lambda writer: _unigram(writer, merges_spaces=False),
    "unigram that merges spaces": lambda writer: _unigram(writer, merges_spaces=True),
}


def write_vocabulary(path, kind):
    """Each puts tokens 1 and 2 around a whole input."""
    with closing(GGUFWriter(path, "llama")) as writer:
        tokens = KINDS[kind](writer)
        types = [TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL for token in tokens]
        writer.add_token_list([*_CONTROL, VISIBLE, *tokens])
        writer.add_token_types([TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, TokenType.USER_DEFINED, *types])
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
