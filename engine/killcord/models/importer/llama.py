"""The Llama architecture: its settings and its tensors, as transformers and as llama.cpp name them."""

import logging
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from gguf import GGUFWriter

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.layout import Count, Dimensions, Epsilon, TensorSpec, match_tensors
from killcord.models.importer.rope import Rope
from killcord.models.importer.tensors import StoredTensor, Tensor
from killcord.models.importer.vocabulary import BpeVocabulary
from killcord.values.observer import Progress, Report

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"
logger = logging.getLogger("killcord.models")

# Only what a GGUF can hold is checked here. Whether it makes sense is judged when that is loaded.
_Whole = Annotated[int, msgspec.Meta(gt=-(2**31), lt=2**31)]
_Real = Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]


class _LlamaConfig(Dimensions):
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


class Llama:
    name = "llama"

    def __init__(self, checkpoint: HfCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = checkpoint.read_json("config.json", _LlamaConfig)
        self._kv_heads = config.num_key_value_heads or config.num_attention_heads
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        self._check_config()
        self._rope = Rope(checkpoint, self._head_size)
        self._vocabulary = BpeVocabulary(checkpoint, config.vocab_size)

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
        _describe_sampling(self._checkpoint, writer)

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

    def _expected_tensors(self) -> Iterator[TensorSpec]:
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self._head_size, self._kv_heads * self._head_size
        attention_bias = config.attention_bias
        modules = (
            (TensorSpec("input_layernorm", "attn_norm", (width,)), False),
            (TensorSpec("self_attn.q_proj", "attn_q", (queries, width), self._head_size), attention_bias),
            (TensorSpec("self_attn.k_proj", "attn_k", (keys, width), self._head_size), attention_bias),
            (TensorSpec("self_attn.v_proj", "attn_v", (keys, width)), attention_bias),
            (TensorSpec("self_attn.o_proj", "attn_output", (width, queries)), attention_bias),
            (TensorSpec("post_attention_layernorm", "ffn_norm", (width,)), False),
            (TensorSpec("mlp.gate_proj", "ffn_gate", (inner, width)), config.mlp_bias),
            (TensorSpec("mlp.up_proj", "ffn_up", (inner, width)), config.mlp_bias),
            (TensorSpec("mlp.down_proj", "ffn_down", (width, inner)), config.mlp_bias),
        )
        yield TensorSpec(_EMBEDDING, "token_embd.weight", (config.vocab_size, width))
        for layer in range(config.num_hidden_layers):
            for module, has_bias in modules:
                yield from module.parameters(f"model.layers.{layer}.", f"blk.{layer}.", bias=has_bias)
        yield TensorSpec("model.norm.weight", "output_norm.weight", (width,))
        if not config.tie_word_embeddings:
            yield TensorSpec(_OUTPUT, "output.weight", (config.vocab_size, width))


def _describe_sampling(checkpoint: HfCheckpoint, writer: GGUFWriter) -> None:
    """Carries over what generation_config.json says about sampling."""
    config = checkpoint.read_json("generation_config.json", dict[str, Any])

    def stated(key: str, shape: Any) -> Any:
        try:
            return msgspec.convert(config.get(key), shape | None)
        except msgspec.ValidationError as error:
            logger.warning("%s: %s in generation_config.json is left out (%s).", checkpoint.label, key, error)
            return None

    # Most files are silent on do_sample, so only an outright false counts as asking for greedy decoding.
    temperature: Any = 0.0 if stated("do_sample", bool) is False else stated("temperature", _Real)
    for add, value in (
        (writer.add_sampling_temp, temperature),
        (writer.add_sampling_top_k, stated("top_k", _Whole)),
        (writer.add_sampling_top_p, stated("top_p", _Real)),
        (writer.add_sampling_min_p, stated("min_p", _Real)),
        (writer.add_sampling_penalty_repeat, stated("repetition_penalty", _Real)),
    ):
        if value is not None:
            add(value)
    if suppressed := stated("suppress_tokens", list[_Whole]):
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)
