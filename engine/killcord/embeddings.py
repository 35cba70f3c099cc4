"""Texts as vectors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from killcord.requests import CompletionRequest


@dataclass(frozen=True)
class EmbeddingRequest(CompletionRequest):
    """One input of `Engine.embed`. Of a completion's fields it uses only `prompt`."""


@dataclass(frozen=True, slots=True)
class Embeddings:
    """A row of length 1 for each input, in their order."""

    vectors: NDArray[np.float32]
    prompt_tokens: int
