"""Texts as vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from killcord.values.errors import InvalidRequest
from killcord.values.requests import CompletionRequest

Inputs = str | Iterable[str | Sequence[int]]


@dataclass(frozen=True)
class EmbeddingRequest(CompletionRequest):
    """One input of `Engine.embed`. Of a completion's fields it uses only `prompt`."""


@dataclass(frozen=True, slots=True)
class Embeddings:
    """A row of length 1 for each input, in their order."""

    vectors: NDArray[np.float32]
    prompt_tokens: int


def embedding_requests(inputs: Inputs) -> list[EmbeddingRequest]:
    requests: list[EmbeddingRequest] = []
    for index, given in enumerate([inputs] if isinstance(inputs, str) else inputs):
        try:
            requests.append(requests[0].with_prompt(given) if requests else EmbeddingRequest(given))
        except InvalidRequest as error:
            place = f"input[{index}]"
            raise InvalidRequest(str(error).replace("prompt", place, 1), place) from None
    return requests
