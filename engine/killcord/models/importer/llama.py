"""The Llama architecture: its settings and its tensors, as transformers and as llama.cpp name them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from gguf import GGUFWriter

from killcord.models.importer.checkpoint import Checkpoint
from killcord.models.importer.rope import Rope
from killcord.models.importer.tensors import StoredTensor, Tensor
from killcord.models.importer.vocabulary import Vocabulary
from killcord.progress import Progress, Report

_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"
_MAX_LAYERS = 512  # llama.cpp asserts it.


class _Config(msgspec.Struct):
    """The defaults are those of transformers."""

    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=_MAX_LAYERS)]
    num_attention_heads: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    max_position_embeddings: _Count = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    architectures: list[str] | None = None


class _Expected(NamedTuple):
    stored_name: str
    gguf_name: str
    shape: tuple[int, ...]
    rotary: bool = False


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
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._rope.describe(writer)
        self._vocabulary.describe(writer)

    def arrange(self, stored: Mapping[str, StoredTensor], report: Report) -> dict[str, Tensor]:
        refusal = self._checkpoint.refusal
        # Old checkpoints hold the rotary frequencies, which transformers too computes afresh.
        left = {name: it for name, it in stored.items() if not name.endswith(".rotary_emb.inv_freq")}
        if self._config.tie_word_embeddings and (output := left.pop(_OUTPUT, None)):
            self._check_tied(left.setdefault(_EMBEDDING, output), output, report)

        tensors = self._rope.tensors()
        for name, gguf_name, shape, rotary in self._expected_tensors():
            if not (tensor := left.pop(name, None)):
                raise refusal(f"it lacks tensor {name!r}")
            if tensor.shape != shape:
                raise refusal(f"tensor {name!r} has shape {tensor.shape}, but config.json implies {shape}")
            tensors[gguf_name] = replace(tensor, rotary_size=self._head_size) if rotary else tensor
        if left:
            raise refusal(f"tensor {min(left)!r} is no part of the Llama that config.json describes")
        return tensors

    def _check_tied(self, embedding: StoredTensor, output: StoredTensor, report: Report) -> None:
        """Versions of transformers disagree on which of two different matrices counts."""
        differ = self._checkpoint.refusal(f"tie_word_embeddings is set, but {_OUTPUT} is not the embedding")
        if (embedding.shape, embedding.dtype) != (output.shape, output.dtype) or len(output.shape) != 2:
            raise differ
        for ours, theirs in zip(embedding.chunks(), output.chunks(), strict=True):
            report(Progress("Comparing the tied embeddings", 0, None))
            if not np.array_equal(ours, theirs):
                raise differ

    def _expected_tensors(self) -> Iterator[_Expected]:
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self._head_size, self._kv_heads * self._head_size
        modules = (
            (_Expected("input_layernorm", "attn_norm", (width,)), False),
            (_Expected("self_attn.q_proj", "attn_q", (queries, width), rotary=True), config.attention_bias),
            (_Expected("self_attn.k_proj", "attn_k", (keys, width), rotary=True), config.attention_bias),
            (_Expected("self_attn.v_proj", "attn_v", (keys, width)), config.attention_bias),
            (_Expected("self_attn.o_proj", "attn_output", (width, queries)), config.attention_bias),
            (_Expected("post_attention_layernorm", "ffn_norm", (width,)), False),
            (_Expected("mlp.gate_proj", "ffn_gate", (inner, width)), config.mlp_bias),
            (_Expected("mlp.up_proj", "ffn_up", (inner, width)), config.mlp_bias),
            (_Expected("mlp.down_proj", "ffn_down", (width, inner)), config.mlp_bias),
        )
        yield _Expected(_EMBEDDING, "token_embd.weight", (config.vocab_size, width))
        for layer in range(config.num_hidden_layers):
            for (name, gguf_name, shape, rotary), has_bias in modules:
                name, gguf_name = f"model.layers.{layer}.{name}", f"blk.{layer}.{gguf_name}"
                yield _Expected(f"{name}.weight", f"{gguf_name}.weight", shape, rotary)
                if has_bias:
                    yield _Expected(f"{name}.bias", f"{gguf_name}.bias", shape[:1], rotary)
        yield _Expected("model.norm.weight", "output_norm.weight", (width,))
        if not config.tie_word_embeddings:
            yield _Expected(_OUTPUT, "output.weight", (config.vocab_size, width))
