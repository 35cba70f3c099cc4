"""The Llama architecture: its settings and its tensors, as transformers and as llama.cpp name them."""

from collections.abc import Iterator, Mapping

import numpy as np
from gguf import GGUFWriter

from killcord.models.importer.checkpoint import Checkpoint
from killcord.models.importer.generation import describe_sampling
from killcord.models.importer.layout import Count, Dimensions, Epsilon, Expected, match_tensors
from killcord.models.importer.rope import Rope
from killcord.models.importer.tensors import StoredTensor, Tensor
from killcord.models.importer.vocabulary import Vocabulary
from killcord.values.observer import Progress, Report

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"


class _Config(Dimensions):
    """The defaults are those of transformers."""

    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Epsilon = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    architectures: list[str] | None = None


class Llama:
    name = "llama"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read_json("config.json", _Config)
        self._kv_heads = config.num_key_value_heads or config.num_attention_heads
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        self._check_config()
        self._rope = Rope(checkpoint, self._head_size)
        self._vocabulary = Vocabulary(checkpoint, config.vocab_size)

    def _check_config(self) -> None:
        config, refusal = self._config, self._checkpoint.refusal
        for architecture in config.architectures or []:
            if architecture.lower() != "llamaforcausallm":
                raise refusal(f"its architecture is {architecture!r}, not 'LlamaForCausalLM'")
        if config.hidden_act not in ("silu", "swish"):
            raise refusal(f"its hidden_act is {config.hidden_act!r}, not 'silu'")
        if config.sliding_window and config.sliding_window < config.max_position_embeddings:
            raise refusal("it has a sliding_window")
        if config.num_attention_heads % self._kv_heads:
            raise refusal("its num_attention_heads is not a multiple of its num_key_value_heads")
        if self._head_size == 0 or self._head_size % 2:
            raise refusal(f"its heads of size {self._head_size} cannot be rotated in pairs")

    def describe(self, writer: GGUFWriter) -> None:
        config = self._config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        config.describe_dimensions(writer)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._rope.describe(writer)
        self._vocabulary.describe(writer)
        describe_sampling(self._checkpoint, writer)

    def ignores(self, stored_name: str) -> bool:
        # Old checkpoints hold the rotary frequencies, which transformers too computes afresh.
        return stored_name.endswith(".rotary_emb.inv_freq")

    def arrange(self, stored: Mapping[str, StoredTensor], report: Report) -> dict[str, Tensor]:
        untied = dict(stored)
        if self._config.tie_word_embeddings and (output := untied.pop(_OUTPUT, None)):
            self._check_tied(untied.setdefault(_EMBEDDING, output), output, report)
        return {**self._rope.tensors(), **match_tensors(self._checkpoint, untied, self._expected_tensors())}

    def _check_tied(self, embedding: StoredTensor, output: StoredTensor, report: Report) -> None:
        """Versions of transformers disagree on which of two different matrices counts."""
        differ = self._checkpoint.refusal(f"tie_word_embeddings is set, but {_OUTPUT} is not the embedding")
        if (embedding.shape, embedding.dtype) != (output.shape, output.dtype) or len(output.shape) != 2:
            raise differ
        for ours, theirs in zip(embedding.chunks(), output.chunks(), strict=True):
            report(Progress("Comparing the tied embeddings", 0, None))
            if not np.array_equal(ours, theirs):
                raise differ

    def _expected_tensors(self) -> Iterator[Expected]:
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self._head_size, self._kv_heads * self._head_size
        modules = (
            (Expected("input_layernorm", "attn_norm", (width,)), False),
            (
                Expected("self_attn.q_proj", "attn_q", (queries, width), self._head_size),
                config.attention_bias,
            ),
            (Expected("self_attn.k_proj", "attn_k", (keys, width), self._head_size), config.attention_bias),
            (Expected("self_attn.v_proj", "attn_v", (keys, width)), config.attention_bias),
            (Expected("self_attn.o_proj", "attn_output", (width, queries)), config.attention_bias),
            (Expected("post_attention_layernorm", "ffn_norm", (width,)), False),
            (Expected("mlp.gate_proj", "ffn_gate", (inner, width)), config.mlp_bias),
            (Expected("mlp.up_proj", "ffn_up", (inner, width)), config.mlp_bias),
            (Expected("mlp.down_proj", "ffn_down", (width, inner)), config.mlp_bias),
        )
        yield Expected(_EMBEDDING, "token_embd.weight", (config.vocab_size, width))
        for layer in range(config.num_hidden_layers):
            for module, has_bias in modules:
                yield from module.in_layer("model.layers", layer).parameters(bias=has_bias)
        yield Expected("model.norm.weight", "output_norm.weight", (width,))
        if not config.tie_word_embeddings:
            yield Expected(_OUTPUT, "output.weight", (config.vocab_size, width))
