"""POST /v1/embeddings."""

import base64
from typing import Any, Literal

import msgspec

from killcord import Embeddings, EngineInfo, InvalidRequest
from killcord_server.dialects.base import read_body

MAX_INPUTS = 2048


class Body(msgspec.Struct):
    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    @property
    def inputs(self) -> list[Any]:
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_one else list(self.input)


def read(data: bytes) -> Body:
    body = read_body(data, Body, {"truncate_prompt_tokens": []})
    if not body.input:
        raise InvalidRequest("input is empty", "input")
    if len(body.inputs) > MAX_INPUTS:
        raise InvalidRequest(f"input has {len(body.inputs)} entries; the limit is {MAX_INPUTS}", "input")
    return body


def check_dimensions(body: Body, info: EngineInfo) -> None:
    """Only models that were trained for it keep their meaning when cut short, and a GGUF does not say."""
    if info.dimensions and body.dimensions not in (None, info.dimensions):
        raise InvalidRequest(f"dimensions must be this model's own, {info.dimensions}", "dimensions")


def reply(body: Body, model: str, result: Embeddings) -> object:
    packed = body.encoding_format == "base64"
    vectors = [
        base64.b64encode(row.astype("<f4")).decode() if packed else row.tolist() for row in result.vectors
    ]
    return {
        "object": "list",
        "model": model,
        "data": [
            {"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }
