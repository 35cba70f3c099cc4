"""The list of tokens, their kinds, and the tokens that begin and end a text."""

import msgspec
from gguf import GGUFWriter, TokenType

from killcord.models.importer.bpe import Bpe
from killcord.models.importer.chat_templates import read_chat_templates
from killcord.models.importer.checkpoint import Checkpoint
from killcord.models.importer.tokenizer_file import AddedToken, Step, TokenId, TokenizerFile, flatten
from killcord.models.source import MissingFiles

_Named = str | AddedToken | None


class _TokenizerConfig(msgspec.Struct):
    bos_token: _Named = None
    eos_token: _Named = None
    unk_token: _Named = None
    pad_token: _Named = None
    added_tokens_decoder: dict[str, AddedToken] = {}


class _GenerationConfig(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: TokenId | list[TokenId] | None = None

    def end_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        if "tokenizer.json" not in checkpoint.settings_files:
            raise checkpoint.refusal("it has no tokenizer.json", MissingFiles)
        self._checkpoint = checkpoint
        self._size = size
        file = checkpoint.read_json("tokenizer.json", TokenizerFile)
        config = checkpoint.read_json("tokenizer_config.json", _TokenizerConfig)
        self._added = self._added_tokens(file, config)
        self._bpe = Bpe(checkpoint, file, self._added)
        self._ids = self._number_tokens()
        self._roles = self._named_roles(config)
        self._find_begin_and_end(flatten(file.post_processor))
        self._templates = read_chat_templates(checkpoint)

    def _added_tokens(self, file: TokenizerFile, config: _TokenizerConfig) -> list[AddedToken]:
        """transformers adds those that only tokenizer_config.json lists."""
        listed = {token.content for token in file.added_tokens}
        added = file.added_tokens + [
            msgspec.structs.replace(token, id=int(key))
            for key, token in config.added_tokens_decoder.items()
            if token.content not in listed and key.isdecimal()
        ]
        for token in added:
            if token.lstrip or token.rstrip or token.single_word:
                raise self._checkpoint.refusal(f"token {token.content!r} sets lstrip, rstrip or single_word")
        return added

    def _number_tokens(self) -> dict[str, int]:
        """llama.cpp aborts the process on two tokens with one text, and ends a token's text at a NUL."""
        refusal = self._checkpoint.refusal
        ids = dict(self._bpe.vocab)
        for token in self._added:
            if ids.setdefault(token.content, token.id) != token.id:
                raise refusal(f"token {token.content!r} has two ids")
        if len(set(ids.values())) != len(ids):
            raise refusal("two of its tokens have the same id")
        for text, token_id in ids.items():
            if token_id >= self._size:
                raise refusal(f"token {text!r} has id {token_id}, but vocab_size is {self._size}")
            if not text or "\0" in text:
                raise refusal(f"llama.cpp cannot hold its token {text!r}")
        return ids

    def _named_roles(self, config: _TokenizerConfig) -> dict[str, int]:
        older = self._checkpoint.read_json("special_tokens_map.json", _TokenizerConfig)
        named = {
            "bos": config.bos_token or older.bos_token,
            "eos": config.eos_token or older.eos_token,
            "unk": config.unk_token or older.unk_token or self._bpe.unknown_token,
            "pad": config.pad_token or older.pad_token,
        }
        roles = {}
        for role, token in named.items():
            text = token.content if isinstance(token, AddedToken) else token
            if text in self._ids:
                roles[role] = self._ids[text]
            elif text and role in ("bos", "eos"):
                raise self._checkpoint.refusal(f"its {role}_token {text!r} is not in its vocabulary")
        return roles

    def _find_begin_and_end(self, post_processors: list[Step]) -> None:
        checkpoint = self._checkpoint
        model = checkpoint.read_json("config.json", _GenerationConfig)
        generation = checkpoint.read_json("generation_config.json", _GenerationConfig)
        # The tokenizer's own comes first: it is the eos_token of chat templates.
        named_end = [self._roles["eos"]] if "eos" in self._roles else []
        self._ends = list(dict.fromkeys(named_end + (generation.end_ids() or model.end_ids())))
        if not 1 <= len(self._ends) <= 3 or max(self._ends) >= self._size:
            raise checkpoint.refusal(
                f"it needs one to three end tokens of its vocabulary, and has {self._ends}"
            )

        before, after = self._wrapping(post_processors)
        # A BOS is always written, or llama.cpp takes an ordinary token for it.
        candidates = [self._roles.get("bos"), *before, model.bos_token_id, self._ends[0]]
        self._begin = next(it for it in candidates if it is not None and 0 <= it < self._size)
        if before not in ([], [self._begin]) or after not in ([], self._ends[:1]):
            raise checkpoint.refusal("its tokenizer wraps a text in tokens other than its BOS and EOS")
        self._adds_begin, self._adds_end = bool(before), bool(after)

    def _wrapping(self, post_processors: list[Step]) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after every text."""
        unknown = self._checkpoint.refusal("its tokenizer has a post-processor that llama.cpp lacks")
        match [step for step in post_processors if step.get("type") != "ByteLevel"]:
            case []:
                return [], []
            case [{"type": "TemplateProcessing", "single": [*pieces]}]:
                sides: list[list[int]] = [[]]
                for piece in pieces:
                    match piece:
                        case {"Sequence": _} | {"seq": _}:
                            sides.append([])
                        case {"ids": [int(token_id)]}:
                            sides[-1].append(token_id)
                        case {"SpecialToken": {"id": str(text)}} if text in self._ids:
                            sides[-1].append(self._ids[text])
                        case _:
                            raise unknown
                if len(sides) == 2:
                    return sides[0], sides[1]
        raise unknown

    def describe(self, writer: GGUFWriter) -> None:
        tokens, kinds = self._list_tokens()
        self._bpe.describe(writer, tokens)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        writer.add_bos_token_id(self._begin)
        # llama.cpp stops at all three alike.
        end_keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add_end, token_id in zip(end_keys, self._ends, strict=False):
            add_end(token_id)
        for role, add_role in (("unk", writer.add_unk_token_id), ("pad", writer.add_pad_token_id)):
            if role in self._roles:
                add_role(self._roles[role])
        writer.add_add_bos_token(self._adds_begin)
        writer.add_add_eos_token(self._adds_end)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self._templates.items()])

    def _list_tokens(self) -> tuple[list[str], list[TokenType]]:
        # Embeddings are often padded to a round size. A merged token never holds a space.
        tokens = [f"[unused {token_id}]" for token_id in range(self._size)]
        kinds = [TokenType.UNUSED] * self._size
        for text, token_id in self._ids.items():
            tokens[token_id] = text
            kinds[token_id] = TokenType.BYTE if text in self._bpe.byte_tokens else TokenType.NORMAL
        for token in self._added:
            special = token.special or token.control or token.id in self._roles.values()
            kinds[token.id] = TokenType.CONTROL if special else TokenType.USER_DEFINED
        return tokens, kinds
