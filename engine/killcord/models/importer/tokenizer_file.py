"""The shape of tokenizer.json."""

from typing import Annotated, Any

import msgspec

TokenId = Annotated[int, msgspec.Meta(ge=0)]
Step = dict[str, Any]


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenizerFile(msgspec.Struct):
    model: dict[str, Any]
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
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
