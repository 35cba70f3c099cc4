"""What tokenizers of every kind have: numbered tokens, added ones, and those that wrap a text.

tokenizer.json is read in version 1.0 of its format and in the 2.0 that tokenizers 1 saves.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from gguf import TokenType

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.source import MissingFiles

TokenId = Annotated[int, msgspec.Meta(ge=0)]
Step = dict[str, Any]


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    control: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenizerFile(msgspec.Struct):
    model: dict[str, Any]
    version: Literal["1.0", "2.0"] = "1.0"
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    piece_normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None
    decoder: Step | None = None


def flatten(stage: Step | None) -> list[Step]:
    """The steps of one stage, in order, whether or not they are wrapped in sequences."""
    match stage:
        case None:
            return []
        case (
            {"type": "Sequence", "normalizers": [*steps]}
            | {"type": "Sequence", "pretokenizers": [*steps]}
            | {"type": "Sequence", "processors": [*steps]}
            | {"type": "Sequence", "decoders": [*steps]}
        ) if all(isinstance(step, dict) for step in steps):
            return [inner for step in steps for inner in flatten(step)]
        case _:
            return [stage]


class _AddedTokensConfig(msgspec.Struct):
    added_tokens_decoder: dict[str, AddedToken] = {}


def read_tokenizer(checkpoint: HfCheckpoint) -> TokenizerFile:
    """With the added tokens that only tokenizer_config.json lists, which transformers adds too."""
    if "tokenizer.json" not in checkpoint.settings_files:
        raise checkpoint.refusal("it has no tokenizer.json", MissingFiles)
    file = checkpoint.read_json("tokenizer.json", TokenizerFile)
    config = checkpoint.read_json("tokenizer_config.json", _AddedTokensConfig)
    listed = {token.content for token in file.added_tokens}
    added = file.added_tokens + [
        msgspec.structs.replace(token, id=int(key))
        for key, token in config.added_tokens_decoder.items()
        if token.content not in listed and key.isdecimal()
    ]
    for token in added:
        if token.lstrip or token.rstrip or token.single_word:
            raise checkpoint.refusal(f"token {token.content!r} sets lstrip, rstrip or single_word")
    return msgspec.structs.replace(file, added_tokens=added)


class TokenTable:
    """`ids` holds the tokens of `vocab` and the added ones. `size` is the embedding's number of rows."""

    def __init__(
        self, checkpoint: HfCheckpoint, vocab: Mapping[str, int], added: Sequence[AddedToken], size: int
    ) -> None:
        self._refusal = refusal = checkpoint.refusal
        self._added = added
        self._size = size
        # llama.cpp aborts the process on two tokens with one text, and ends a token's text at a NUL.
        self.ids = ids = dict(vocab)
        for token in added:
            if ids.setdefault(token.content, token.id) != token.id:
                raise refusal(f"token {token.content!r} has two ids")
        if len(set(ids.values())) != len(ids):
            raise refusal("two of its tokens have the same id")
        for text, token_id in ids.items():
            if token_id >= size:
                raise refusal(f"token {text!r} has id {token_id}, but vocab_size is {size}")
            if not text or "\0" in text:
                raise refusal(f"llama.cpp cannot hold its token {text!r}")

    def wrapping(self, post_processor: Step | None) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after every text."""
        unknown = self._refusal("its tokenizer has a post-processor that llama.cpp lacks")
        match [step for step in flatten(post_processor) if step.get("type") != "ByteLevel"]:
            case []:
                return [], []
            case [{"type": "BertProcessing", "cls": [_, int(first)], "sep": [_, int(last)]}]:
                return [first], [last]
            case [{"type": "TemplateProcessing", "single": [*pieces]}]:
                sides: list[list[int]] = [[]]
                for piece in pieces:
                    match piece:
                        case {"Sequence": _} | {"seq": _}:
                            sides.append([])
                        case {"ids": [int(token_id)]}:
                            sides[-1].append(token_id)
                        case {"SpecialToken": {"id": str(text)}} if text in self.ids:
                            sides[-1].append(self.ids[text])
                        case _:
                            raise unknown
                if len(sides) == 2:
                    return sides[0], sides[1]
        raise unknown

    def rows(
        self, role_ids: Collection[int] = (), byte_tokens: Collection[str] = ()
    ) -> tuple[list[str], list[TokenType]]:
        """The text and the kind of each id. An added token that has a role is a control token."""
        # Embeddings are often padded to a round size. A piece of a text never holds a space.
        tokens = [f"[unused {token_id}]" for token_id in range(self._size)]
        kinds = [TokenType.UNUSED] * self._size
        for text, token_id in self.ids.items():
            tokens[token_id] = text
            kinds[token_id] = TokenType.BYTE if text in byte_tokens else TokenType.NORMAL
        for token in self._added:
            special = token.special or token.control or token.id in role_ids
            kinds[token.id] = TokenType.CONTROL if special else TokenType.USER_DEFINED
        return tokens, kinds
