"""BERT's WordPiece vocabulary, as llama.cpp's WPM tokenizer takes it."""

import string

import msgspec
from gguf import GGUFWriter, TokenType

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.tokenizer_file import (
    Step,
    TokenId,
    TokenizerFile,
    TokenTable,
    flatten,
    read_tokenizer,
)

_WORD_START = "▁"
_LONGEST_WORD_KEY = "killcord.tokenizer.max_word_chars"


class _WordPieceModel(msgspec.Struct):
    vocab: dict[str, TokenId]
    unk_token: str = "[UNK]"
    continuing_subword_prefix: str = "##"
    max_input_chars_per_word: int = 100


class _Normalizer(msgspec.Struct, tag="BertNormalizer", forbid_unknown_fields=True):
    clean_text: bool = True
    handle_chinese_chars: bool = True
    strip_accents: bool | None = None
    lowercase: bool = True

    def effect(self) -> tuple[bool, bool, bool]:
        strips = self.lowercase if self.strip_accents is None else self.strip_accents
        return self.lowercase, strips, self.handle_chinese_chars


class _BertTokenizerConfig(msgspec.Struct):
    """The defaults are those of BertTokenizer."""

    tokenizer_class: str | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True


class WordPiece:
    def __init__(self, checkpoint: HfCheckpoint, size: int) -> None:
        self._checkpoint = checkpoint
        file = read_tokenizer(checkpoint)
        if (kind := file.model.get("type", "WordPiece")) != "WordPiece":
            raise checkpoint.refusal(f"its tokenizer is {kind!r}, not 'WordPiece'")
        self._model = model = checkpoint.convert(file.model, _WordPieceModel, "the model in tokenizer.json")
        if not model.continuing_subword_prefix or not 0 < model.max_input_chars_per_word < 2**32:
            raise checkpoint.refusal("its tokenizer has no subword prefix, or no usable longest word")
        self.lowercases, self._strips_accents, _ = self._read_normalizer(file).effect()

        table = TokenTable(checkpoint, model.vocab, file.added_tokens, size)
        if model.unk_token not in model.vocab:
            raise checkpoint.refusal(f"its unk_token {model.unk_token!r} is not in its vocabulary")
        self._unknown = model.vocab[model.unk_token]
        self._first, self._last = self._read_wrapping(table, file.post_processor)
        self._tokens, self._kinds = self._respell(table, file)

    def _read_normalizer(self, file: TokenizerFile) -> _Normalizer:
        refusal = self._checkpoint.refusal
        if flatten(file.piece_normalizer) + flatten(file.pre_tokenizer) != [{"type": "BertPreTokenizer"}]:
            raise refusal("its pre-tokenizer is not BertPreTokenizer")
        match flatten(file.normalizer):
            case [{"type": "BertNormalizer"} as step]:
                normalizer = self._checkpoint.convert(step, _Normalizer, "the normalizer in tokenizer.json")
            case _:
                raise refusal("its normalizer is not BertNormalizer")
        if not (normalizer.clean_text and normalizer.handle_chinese_chars):
            raise refusal("its normalizer turns off clean_text or handle_chinese_chars")
        self._check_not_overridden(normalizer)
        return normalizer

    def _check_not_overridden(self, normalizer: _Normalizer) -> None:
        """transformers' BertTokenizer puts its own settings in place of those in tokenizer.json."""
        config = self._checkpoint.read_json("tokenizer_config.json", _BertTokenizerConfig)
        if config.tokenizer_class in ("PreTrainedTokenizerFast", "TokenizersBackend"):
            return
        if config.tokenizer_class not in (None, "BertTokenizer", "BertTokenizerFast"):
            raise self._checkpoint.refusal(f"its tokenizer_class is {config.tokenizer_class!r}")
        override = _Normalizer(
            handle_chinese_chars=config.tokenize_chinese_chars,
            strip_accents=config.strip_accents,
            lowercase=config.do_lower_case,
        )
        if override.effect() != normalizer.effect():
            raise self._checkpoint.refusal(
                "its tokenizer_config.json and its tokenizer.json disagree on case, accents or Chinese"
            )

    def _read_wrapping(self, table: TokenTable, post_processor: Step | None) -> tuple[int, int]:
        match table.wrapping(post_processor):
            case [first], [last] if {first, last} <= set(table.ids.values()):
                return first, last
        raise self._checkpoint.refusal("its tokenizer does not wrap a text as [CLS] and [SEP] do")

    def _respell(self, table: TokenTable, file: TokenizerFile) -> tuple[list[str], list[TokenType]]:
        """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
        refusal, prefix = self._checkpoint.refusal, self._model.continuing_subword_prefix
        for token in file.added_tokens:
            # llama.cpp normalizes no added token, and takes one without punctuation for a piece of words too.
            if token.normalized or not any(char in string.punctuation for char in token.content):
                raise refusal(f"its added token {token.content!r} is normalized, or a plain word")
        tokens, kinds = table.rows()
        for token_id, (text, kind) in enumerate(zip(tokens, kinds, strict=True)):
            if kind is TokenType.NORMAL:
                continues = text.startswith(prefix) and text != prefix
                tokens[token_id] = text.removeprefix(prefix) if continues else _WORD_START + text
                if continues and tokens[token_id].startswith(_WORD_START):
                    raise refusal(f"llama.cpp would take its token {text!r} for the start of a word")
        if len(set(tokens)) != len(tokens):
            raise refusal("two of its tokens are the same to llama.cpp")
        return tokens, kinds

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("bert")
        writer.add_token_list(self._tokens)
        writer.add_token_types(self._kinds)
        writer.add_bos_token_id(self._first)
        writer.add_sep_token_id(self._last)
        writer.add_unk_token_id(self._unknown)
        # Neither is ever fed to the model, but llama.cpp's default ids may be those of ordinary tokens.
        for text, add_role in (("[PAD]", writer.add_pad_token_id), ("[MASK]", writer.add_mask_token_id)):
            add_role(self._model.vocab.get(text, self._unknown))
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", self.lowercases)
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", self._strips_accents)
        # WordPiece reads a longer word as unknown. llama.cpp has no such limit, so its caller must apply it.
        writer.add_uint32(_LONGEST_WORD_KEY, self._model.max_input_chars_per_word)
