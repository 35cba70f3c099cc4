"""The shape of tokenizer.json, in version 1.0 of its format and in the 2.0 that tokenizers 1 saves."""

from typing import Annotated, Any, Literal

import msgspec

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
