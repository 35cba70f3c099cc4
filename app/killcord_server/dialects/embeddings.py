"""POST /v1/embeddings."""

import base64
from typing import Any, Literal

import msgspec

from killcord import Embeddings, EngineInfo, InvalidRequest
from killcord_server.dialects.base import read_body
from killcord_server.dialects.encoding import LazyList

MAX_INPUTS = 2048


class EmbeddingsBody(msgspec.Struct):
    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    model_token_ids: bool = False

    @property
    def inputs(self) -> list[Any]:
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_one else list(self.input)


def read(data: bytes) -> EmbeddingsBody:
    body = read_body(data, EmbeddingsBody, {"truncate_prompt_tokens": []})
    if not body.input:
        raise InvalidRequest("input is empty", "input")
    if len(body.inputs) > MAX_INPUTS:
        raise InvalidRequest(f"input has {len(body.inputs)} entries; the limit is {MAX_INPUTS}", "input")
    return body


def check(body: EmbeddingsBody, info: EngineInfo) -> None:
    if info.dimensions is None:
        return  # The engine refuses it for a better reason.
    # Only models that were trained for it keep their meaning when cut short, and a GGUF does not say.
    if body.dimensions not in (None, info.dimensions):
        raise InvalidRequest(f"dimensions must be this model's own, {info.dimensions}", "dimensions")
    for index, given in enumerate(() if body.model_token_ids else body.inputs):
        if isinstance(given, list) and given and not _is_wrapped(given, info):
            raise InvalidRequest(
                f"input[{index}] has token ids that may be another model's, which would give the vector of "
                "other words. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
                'If they are this model\'s ids, add "model_token_ids": true',
                f"input[{index}]",
            )


def _is_wrapped(ids: list[Any], info: EngineInfo) -> bool:
    """Only this model's tokenizer puts its markers around a text. One alone could be chance."""
    opening, closing = list(info.opening_tokens), list(info.closing_tokens)
    return bool(opening and closing) and ids[: len(opening)] == opening and ids[-len(closing) :] == closing


def reply(body: EmbeddingsBody, model: str, result: Embeddings) -> object:
    def described(index: int) -> object:
        row = result.vectors[index]
        vector = (
            base64.b64encode(row.astype("<f4")).decode() if body.encoding_format == "base64" else row.tolist()
        )
        return {"object": "embedding", "index": index, "embedding": vector}

    return {
        "object": "list",
        "model": model,
        "data": LazyList(described, range(len(result.vectors))),
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }
