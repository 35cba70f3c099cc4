"""The models that can be written: tiny ones for tests, and ones of real sizes for benchmarks."""

from collections.abc import Mapping
from types import MappingProxyType

from killcord.testing.random_weights.architectures import Gemma3, Llama, Mamba, Qwen3, Qwen35, Shape

_QWEN_TOKENS = 151_936
_TINY = {"layers": 4, "width": 128, "context": 8192}
_TINY_TRANSFORMER = {**_TINY, "feed_forward": 256, "heads": 4, "kv_heads": 2, "head_size": 64}

SHAPES: Mapping[str, Shape] = MappingProxyType(
    {
        "tiny-llama": Llama(**_TINY_TRANSFORMER),
        "tiny-gemma3": Gemma3(**_TINY_TRANSFORMER, window=32, global_every=2),
        "tiny-qwen35": Qwen35(**_TINY_TRANSFORMER, attention_every=2, state_heads=2, state_size=64),
        "tiny-mamba": Mamba(**_TINY, state_size=16, step_rank=32),
        "hybrid-93m": Qwen35(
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
        "llama-1b": Llama(
            layers=16,
            width=2048,
            context=131_072,
            least_tokens=128_256,
            feed_forward=8192,
            heads=32,
            kv_heads=8,
            head_size=64,
        ),
        "qwen3-4b": Qwen3(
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
        "wide-vocabulary": Llama(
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
