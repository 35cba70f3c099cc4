"""Finds the one of llama.cpp's tokenizers that cuts text as a BPE tokenizer.json does, by its structure."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import msgspec
from gguf import GGUFWriter

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.tokenizer_file import AddedToken, Step, TokenId, TokenizerFile, flatten

_SPACE = "▁"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_NEWLINE_BESIDE_TEXT = re.compile(r"\n[^\n]|[^\n]\n")

_DIGITS = r"\p{N}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# (The patterns that split text, in order, ignore_merges) -> llama.cpp's name, which implies both.
_PRE_TOKENIZERS: Mapping[tuple[tuple[str | None, ...], bool], str] = MappingProxyType(
    {
        ((_GPT2_WORDS,), False): "gpt-2",
        ((_DIGITS, _GPT2_WORDS), False): "smollm",
        ((_LLAMA3_WORDS,), True): "llama-bpe",
        ((_LLAMA3_WORDS,), False): "dbrx",
        ((_LLAMA3_WORDS.replace("{1,3}", ""),), False): "qwen2",
    }
)
_DECODERS = ("ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip")


class _BpeModel(msgspec.Struct):
    vocab: dict[str, TokenId]
    merges: list[str | tuple[str, str]]
    byte_level: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False
    unk_token: str | None = None
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class Bpe:
    def __init__(self, checkpoint: HfCheckpoint, file: TokenizerFile, added: Sequence[AddedToken]) -> None:
        self._refusal = refusal = checkpoint.refusal
        if (kind := file.model.get("type", "BPE")) != "BPE":
            raise refusal(f"its tokenizer is {kind!r}, not 'BPE'")
        self._model = model = checkpoint.convert(file.model, _BpeModel, "the model in tokenizer.json")
        if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
            raise refusal("its tokenizer has dropout, a subword prefix or a word suffix")
        if any(step.get("type") not in _DECODERS for step in flatten(file.decoder)):
            raise refusal("its tokenizer has a decoder that llama.cpp lacks")

        self.vocab = model.vocab
        self.unknown_token = model.unk_token
        self.byte_tokens = _BYTE_TOKENS if model.byte_fallback else frozenset()
        self._merges = [tuple(it.split(" ")) if isinstance(it, str) else it for it in model.merges]
        if not self._merges or any(len(pair) != 2 or " " in "".join(pair) for pair in self._merges):
            raise refusal("its tokenizer's merges are not pairs of tokens without spaces")

        # Without a pre-tokenizer, llama.cpp's SentencePiece tokenizer is meant.
        self._pre_tokenizer: str | None = None
        self._space_before_first_text = False
        normalizers = flatten(file.normalizer)
        splits = flatten(file.piece_normalizer) + flatten(file.pre_tokenizer)
        if model.byte_fallback and not model.byte_level:
            self._recognise_sentencepiece(normalizers, splits, added)
        else:
            self._recognise_byte_level(normalizers, splits)

    def _recognise_byte_level(self, normalizers: list[Step], splits: list[Step]) -> None:
        if normalizers:
            raise self._refusal(f"its tokenizer has the normalizer {normalizers[0].get('type')!r}")
        byte_level, patterns = self._model.byte_level, tuple(map(_split_pattern, splits))
        match splits:  # In version 1.0 the last step maps text to bytes, and may split it too.
            case [*_, {"type": "ByteLevel", "add_prefix_space": False} as last]:
                byte_level = True
                patterns = patterns[:-1] + ((_GPT2_WORDS,) if last.get("use_regex", True) else ())
        structure = (patterns, self._model.ignore_merges)
        if not byte_level or structure not in _PRE_TOKENIZERS:
            raise self._refusal("its pre-tokenizer is not that of GPT-2, SmolLM or Llama 3")
        self._pre_tokenizer = _PRE_TOKENIZERS[structure]

    def _recognise_sentencepiece(
        self, normalizers: list[Step], splits: list[Step], added: Sequence[AddedToken]
    ) -> None:
        if self._model.ignore_merges or not self.vocab.keys() >= _BYTE_TOKENS:
            raise self._refusal("its byte-fallback tokenizer sets ignore_merges or lacks some bytes")
        if normalizers and any(token.normalized for token in added):
            raise self._refusal("its tokenizer normalizes its added tokens")
        mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        match splits:
            case [] if normalizers == [{"type": "Prepend", "prepend": _SPACE}, mark_spaces]:
                self._check_every_split_is_a_merge({token.content for token in added})
            case [] if normalizers == [mark_spaces]:
                self._merge_within_lines()
            case [step] if not normalizers and (scheme := _metaspace_scheme(step)) in ("first", "never"):
                self._merge_within_lines()
                self._space_before_first_text = scheme == "first"
            case _:
                raise self._refusal(
                    "its byte-fallback tokenizer marks spaces in a way that llama.cpp does not"
                )

    def _check_every_split_is_a_merge(self, added: set[str]) -> None:
        """llama.cpp's SentencePiece has no list of merges: it joins any two tokens that spell a third."""
        merges = set(self._merges)
        for token in self.vocab.keys() - added - _BYTE_TOKENS:
            for cut in range(1, len(token)):
                pair = token[:cut], token[cut:]
                if pair not in merges and pair[0] in self.vocab and pair[1] in self.vocab:
                    raise self._refusal(f"its tokenizer lacks the merge {pair}, which llama.cpp would make")

    def _merge_within_lines(self) -> None:
        """This llama.cpp pre-tokenizer marks spaces, falls back to bytes, and splits only at newlines."""
        if any(_NEWLINE_BESIDE_TEXT.search("".join(pair)) for pair in self._merges):
            raise self._refusal("its byte-fallback tokenizer merges newlines with other text")
        self._pre_tokenizer = "sarvam-moe"

    def describe(self, writer: GGUFWriter, tokens: Sequence[str]) -> None:
        if self._pre_tokenizer is None:
            writer.add_tokenizer_model("llama")
            writer.add_add_space_prefix(True)
            # Reversed, so that a token's earliest merge is the one that counts.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self._merges))) for token in tokens])
            return
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_merges([" ".join(pair) for pair in self._merges])
        writer.add_bool("tokenizer.ggml.clean_spaces", False)
        if self._space_before_first_text:
            writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")


def _split_pattern(step: Step) -> str | None:
    """What the step cuts out of the text as pieces of their own, if that is all it does."""
    if step.get("behavior", "Isolated") != "Isolated" or step.get("invert"):
        return None
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _DIGITS
        case {"type": "Split", "pattern": {"Regex": str(pattern) | {"pattern": str(pattern)}}}:
            return pattern
    return None


def _metaspace_scheme(step: Step) -> str | None:
    """Where the step puts a space in front, if it otherwise only marks spaces."""
    if step.get("type") != "Metaspace" or step.get("replacement") != _SPACE:
        return None
    match step:
        case {"prepend_scheme": str(scheme), "split": False}:
            return scheme
        case {"prepend": str(scheme), "whitespace_match": "only_space"}:
            return scheme
    return None
