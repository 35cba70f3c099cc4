"""The settings and tensors that llama.cpp expects of each architecture."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gguf import GGUFWriter

from killcord.testing.random_weights.tensors import Matrix, Tensors, Uniform

_CONVOLUTION = 4
# A recurrent state fades by a factor of e over some hundreds of tokens, so it remembers a whole test prompt.
_DECAY = (-0.006, -0.001)


def _norm(size: int) -> Uniform:
    return Uniform((size,), 0.9, 1.1)


@dataclass(frozen=True, kw_only=True)
class Shape(ABC):
    """The output matrix is always the embedding."""

    architecture: ClassVar[str]
    layers: int
    width: int
    context: int
    least_tokens: int = 0

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_context_length(self.context)
        writer.add_layer_norm_rms_eps(1e-6)

    def tensors(self, token_count: int) -> Tensors:
        return {
            "token_embd.weight": Matrix(token_count, self.width),
            **{
                f"blk.{index}.{name}": tensor
                for index in range(self.layers)
                for name, tensor in {"attn_norm.weight": _norm(self.width), **self._layer(index)}.items()
            },
            "output_norm.weight": _norm(self.width),
        }

    @abstractmethod
    def _layer(self, index: int) -> Tensors: ...


@dataclass(frozen=True, kw_only=True)
class LlamaShape(Shape):
    architecture: ClassVar[str] = "llama"
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)

    def _layer(self, index: int) -> Tensors:
        return {**self._attention(), "ffn_norm.weight": _norm(self.width), **self._feed_forward()}

    def _attention(self) -> Tensors:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "attn_q.weight": Matrix(queries, self.width),
            "attn_k.weight": Matrix(keys, self.width),
            "attn_v.weight": Matrix(keys, self.width),
            "attn_output.weight": Matrix(self.width, queries),
        }

    def _feed_forward(self) -> Tensors:
        return {
            "ffn_gate.weight": Matrix(self.feed_forward, self.width),
            "ffn_up.weight": Matrix(self.feed_forward, self.width),
            "ffn_down.weight": Matrix(self.width, self.feed_forward),
        }


@dataclass(frozen=True, kw_only=True)
class Qwen3Shape(LlamaShape):
    architecture: ClassVar[str] = "qwen3"

    def _attention(self) -> Tensors:
        norm = _norm(self.head_size)
        return {**super()._attention(), "attn_q_norm.weight": norm, "attn_k_norm.weight": norm}


@dataclass(frozen=True, kw_only=True)
class Gemma3Shape(Qwen3Shape):
    architecture: ClassVar[str] = "gemma3"
    window: int
    global_every: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_sliding_window(self.window)
        writer.add_sliding_window_pattern(self.global_every)

    def _layer(self, index: int) -> Tensors:
        norm = _norm(self.width)
        return {**super()._layer(index), "post_attention_norm.weight": norm, "post_ffw_norm.weight": norm}


@dataclass(frozen=True, kw_only=True)
class Qwen35Shape(Qwen3Shape):
    """Gated delta nets, with attention in every few layers."""

    architecture: ClassVar[str] = "qwen35"
    attention_every: int
    state_heads: int
    state_size: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        rotated_pairs = self.head_size // 8
        third = rotated_pairs // 3
        writer.add_rope_dimension_count(2 * rotated_pairs)
        writer.add_rope_dimension_sections([rotated_pairs - 2 * third, third, third, 0])
        writer.add_full_attention_interval(self.attention_every)
        writer.add_ssm_conv_kernel(_CONVOLUTION)
        writer.add_ssm_inner_size(self.state_heads * self.state_size)
        writer.add_ssm_state_size(self.state_size)
        writer.add_ssm_time_step_rank(self.state_heads)
        writer.add_ssm_group_count(self.state_heads)

    def _layer(self, index: int) -> Tensors:
        mixer = self._delta_net() if (index + 1) % self.attention_every else self._attention()
        return {**mixer, "post_attention_norm.weight": _norm(self.width), **self._feed_forward()}

    def _attention(self) -> Tensors:
        queries_and_gates = Matrix(2 * self.heads * self.head_size, self.width)
        return {**super()._attention(), "attn_q.weight": queries_and_gates}

    def _delta_net(self) -> Tensors:
        inner = self.state_heads * self.state_size
        return {
            "attn_qkv.weight": Matrix(3 * inner, self.width),
            "attn_gate.weight": Matrix(inner, self.width),
            "ssm_conv1d.weight": Uniform((3 * inner, _CONVOLUTION), -1, 1),
            "ssm_dt.bias": Uniform((self.state_heads,), -0.5, 0.5),
            "ssm_a": Uniform((self.state_heads,), *_DECAY),
            "ssm_alpha.weight": Matrix(self.state_heads, self.width),
            "ssm_beta.weight": Matrix(self.state_heads, self.width),
            "ssm_norm.weight": _norm(self.state_size),
            "ssm_out.weight": Matrix(self.width, inner),
        }


@dataclass(frozen=True, kw_only=True)
class MambaShape(Shape):
    architecture: ClassVar[str] = "mamba"
    state_size: int
    step_rank: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_ssm_conv_kernel(_CONVOLUTION)
        writer.add_ssm_inner_size(2 * self.width)
        writer.add_ssm_state_size(self.state_size)
        writer.add_ssm_time_step_rank(self.step_rank)

    def _layer(self, index: int) -> Tensors:
        inner = 2 * self.width
        return {
            "ssm_in.weight": Matrix(2 * inner, self.width),
            "ssm_conv1d.weight": Uniform((inner, _CONVOLUTION), -1, 1),
            "ssm_conv1d.bias": Uniform((inner,), -0.5, 0.5),
            "ssm_x.weight": Matrix(self.step_rank + 2 * self.state_size, inner),
            "ssm_dt.weight": Matrix(inner, self.step_rank),
            "ssm_dt.bias": Uniform((inner,), -0.5, 0.5),
            "ssm_a": Uniform((inner, self.state_size), *_DECAY),
            "ssm_d": _norm(inner),
            "ssm_out.weight": Matrix(self.width, inner),
        }
