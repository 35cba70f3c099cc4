"""GGUF files of real architectures with random weights: llama.cpp runs them, and they say nonsense."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from types import MappingProxyType

from gguf import GGUFWriter

from killcord.testing.random_weights.architectures import (
    Gemma3Shape,
    LlamaShape,
    MambaShape,
    Qwen3MoeShape,
    Qwen3Shape,
    Qwen35Shape,
    Shape,
)
from killcord.testing.random_weights.mtp_heads import Gemma4Shape, Qwen35MtpShape
from killcord.testing.random_weights.tensors import QUANTS, write_tensors
from killcord.testing.random_weights.vocabulary import (
    Vocabulary,
    add_vocabulary,
    byte_vocabulary,
    read_vocabulary,
)

__all__ = ["QUANTS", "SHAPES", "write_random_model"]

_QWEN_TOKENS = 151_936
_TINY = {"layers": 4, "width": 128, "context": 8192}
_TINY_TRANSFORMER = {**_TINY, "feed_forward": 256, "heads": 4, "kv_heads": 2, "head_size": 64}
_TINY_WINDOW = {**_TINY_TRANSFORMER, "window": 32, "global_every": 2}
_TINY_HYBRID = {**_TINY_TRANSFORMER, "attention_every": 2, "state_heads": 2, "state_size": 64}

# Tiny ones for tests, and ones of real sizes for benchmarks.
SHAPES: Mapping[str, Shape] = MappingProxyType(
    {
        "tiny-llama": LlamaShape(**_TINY_TRANSFORMER),
        "tiny-gemma3": Gemma3Shape(**_TINY_WINDOW),
        "tiny-gemma4": Gemma4Shape(**_TINY_WINDOW),
        "tiny-qwen35": Qwen35Shape(**_TINY_HYBRID),
        "tiny-qwen35-mtp": Qwen35MtpShape(**_TINY_HYBRID, has_trunk=True, has_head=True),
        "tiny-mamba": MambaShape(**_TINY, state_size=16, step_rank=32),
        "moe-52m": Qwen3MoeShape(**_TINY_TRANSFORMER | {"layers": 8}, experts=64, experts_used=4),
        # As little attention as there can be, so that a prompt of 100,000 tokens takes seconds.
        "long-hybrid": Qwen35Shape(
            **_TINY_HYBRID | {"layers": 2, "heads": 1, "kv_heads": 1, "context": 262_144}
        ),
        "hybrid-93m": Qwen35Shape(
            layers=8,
            width=768,
            context=32_768,
            least_tokens=49_152,
            feed_forward=1408,
            heads=8,
            kv_heads=2,
            head_size=128,
            attention_every=4,
            state_heads=8,
            state_size=128,
        ),
        "window-93m": Gemma3Shape(
            layers=12,
            width=768,
            context=32_768,
            least_tokens=49_152,
            feed_forward=1312,
            heads=6,
            kv_heads=2,
            head_size=128,
            window=512,
            global_every=6,
        ),
        # Like Gemma 3 4B, whose windows are a large part of its memory, but with fewer weights.
        "window-1b": Gemma3Shape(
            layers=18,
            width=2048,
            context=131_072,
            least_tokens=49_152,
            feed_forward=6144,
            heads=8,
            kv_heads=4,
            head_size=256,
            window=1024,
            global_every=6,
        ),
        "llama-1b": LlamaShape(
            layers=16,
            width=2048,
            context=131_072,
            least_tokens=128_256,
            feed_forward=8192,
            heads=32,
            kv_heads=8,
            head_size=64,
        ),
        "qwen3-4b": Qwen3Shape(
            layers=36,
            width=2560,
            context=40_960,
            least_tokens=_QWEN_TOKENS,
            feed_forward=9728,
            heads=32,
            kv_heads=8,
            head_size=128,
        ),
        # SmolLM2-135M's layers, where sampling is as dear as on a large model.
        "wide-vocabulary": LlamaShape(
            layers=30,
            width=576,
            context=8192,
            least_tokens=_QWEN_TOKENS,
            feed_forward=1536,
            heads=9,
            kv_heads=3,
            head_size=64,
        ),
    }
)


def write_random_model(
    path: Path,
    shape: str,
    *,
    vocabulary_from: Path | None = None,
    quant: str = "F32",
    seed: int = 0,
    head_apart: bool = False,
) -> None:
    """Write one of `SHAPES` in one of `QUANTS`. A seed gives the same weights in each, but for rounding.

    The tokenizer and chat template are those of the GGUF `vocabulary_from`. Without it, each byte is
    the token of its own value, 256 and 257 are ChatML's markers, and no BOS is added.

    With `head_apart`, an MTP head goes into `mtp-NAME.gguf` beside the model, and has the same weights as it
    would have inside. Gemma 4's head always goes there.
    """
    if shape not in SHAPES:
        raise ValueError(f"there is no shape {shape!r}: name one of {', '.join(SHAPES)}")
    if quant not in QUANTS:
        raise ValueError(f"cannot write {quant!r}: name one of {', '.join(QUANTS)}")
    model, head = SHAPES[shape].files(head_apart)
    if head_apart and not head:
        raise ValueError(f"{shape} has no MTP head to write apart")
    vocabulary = read_vocabulary(vocabulary_from) if vocabulary_from else byte_vocabulary()
    _write_file(path, model, vocabulary, quant, seed)
    if head:
        _write_file(path.with_name(f"mtp-{path.name}"), head, vocabulary, quant, seed)


def _write_file(path: Path, shape: Shape, vocabulary: Vocabulary, quant: str, seed: int) -> None:
    with closing(GGUFWriter(path, shape.architecture)) as writer:
        shape.describe(writer)
        token_count = add_vocabulary(writer, vocabulary, shape.least_tokens)
        write_tensors(writer, shape.tensors(token_count), quant, seed, shape.left_out())
