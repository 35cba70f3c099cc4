"""GGUF files of real architectures with random weights: llama.cpp runs them, and they say nonsense."""

from contextlib import closing
from pathlib import Path

from gguf import GGUFWriter

from killcord.testing.random_weights.shapes import SHAPES
from killcord.testing.random_weights.tensors import QUANTS, write_tensors
from killcord.testing.random_weights.vocabulary import add_vocabulary, byte_vocabulary, read_vocabulary

__all__ = ["QUANTS", "SHAPES", "write_random_model"]


def write_random_model(
    path: Path, shape: str, *, vocabulary_from: Path | None = None, quant: str = "F32", seed: int = 0
) -> None:
    """Write one of `SHAPES` in one of `QUANTS`. A seed gives the same weights in each, but for rounding.

    The tokenizer and chat template are those of the GGUF `vocabulary_from`. Without it, each byte is
    the token of its own value, 256 and 257 are ChatML's markers, and no BOS is added.
    """
    if shape not in SHAPES:
        raise ValueError(f"there is no shape {shape!r}: name one of {', '.join(SHAPES)}")
    if quant not in QUANTS:
        raise ValueError(f"cannot write {quant!r}: name one of {', '.join(QUANTS)}")
    model = SHAPES[shape]
    vocabulary = read_vocabulary(vocabulary_from) if vocabulary_from else byte_vocabulary()
    with closing(GGUFWriter(path, model.architecture)) as writer:
        model.describe(writer)
        token_count = add_vocabulary(writer, vocabulary, model.least_tokens)
        write_tensors(writer, model.tensors(token_count), quant, seed)
