"""The settings and tensors that llama.cpp expects of each architecture."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import ClassVar

from gguf import GGUFWriter

from killcord.testing.random_weights.tensors import Experts, Matrix, Tensors, Uniform

_CONVOLUTION = 4
# A recurrent state fades by a factor of e over some hundreds of tokens, so it remembers a whole test prompt.
_DECAY = (-0.006, -0.001)


def norm_weights(size: int, gain: float = 1) -> Uniform:
    return Uniform((size,), 0.9 * gain, 1.1 * gain)


@dataclass(frozen=True, kw_only=True)
class Shape(ABC):
    """The output matrix is the embedding, unless `tensors` has another."""

    architecture: ClassVar[str]
    layers: int
    width: int
    context: int
    least_tokens: int = 0

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self._block_count())
        writer.add_embedding_length(self.width)
        writer.add_context_length(self.context)
        writer.add_layer_norm_rms_eps(1e-6)

    def tensors(self, token_count: int) -> Tensors:
        return {
            "token_embd.weight": Matrix(token_count, self.width),
            **self._blocks(range(self.layers)),
            "output_norm.weight": norm_weights(self.width),
        }

    def left_out(self) -> Collection[str]:
        """Those of `tensors` that are in another file."""
        return ()

    def files(self, head_apart: bool) -> tuple["Shape", "Shape | None"]:
        """The shape of the model's file, and of its MTP head's if that has one."""
        return self, None

    def _block_count(self) -> int:
        return self.layers

    def _blocks(self, indices: Iterable[int]) -> Tensors:
        first = {"attn_norm.weight": norm_weights(self.width)}
        return {
            f"blk.{index}.{name}": tensor
            for index in indices
            for name, tensor in {**first, **self._layer(index)}.items()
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
        return {**self._attention(), "ffn_norm.weight": norm_weights(self.width), **self._feed_forward()}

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
        norm = norm_weights(self.head_size)
        return {**super()._attention(), "attn_q_norm.weight": norm, "attn_k_norm.weight": norm}


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeShape(Qwen3Shape):
    architecture: ClassVar[str] = "qwen3moe"
    experts: int
    experts_used: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.experts_used)
        writer.add_expert_feed_forward_length(self.feed_forward)

    def _feed_forward(self) -> Tensors:
        widening = Experts(self.feed_forward, self.width, count=self.experts)
        return {
            "ffn_gate_inp.weight": Uniform((self.experts, self.width), -0.5, 0.5),
            "ffn_gate_exps.weight": widening,
            "ffn_up_exps.weight": widening,
            "ffn_down_exps.weight": Experts(self.width, self.feed_forward, count=self.experts),
        }


@dataclass(frozen=True, kw_only=True)
class Gemma3Shape(Qwen3Shape):
    architecture: ClassVar[str] = "gemma3"
    window: int
    global_every: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_sliding_window(self.window)
        writer.add_sliding_window_pattern(self._window_pattern())

    def _window_pattern(self) -> int | list[bool]:
        return self.global_every

    def _layer(self, index: int) -> Tensors:
        norm = norm_weights(self.width)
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
        return {**mixer, "post_attention_norm.weight": norm_weights(self.width), **self._feed_forward()}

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
            "ssm_norm.weight": norm_weights(self.state_size),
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
            "ssm_d": norm_weights(inner),
            "ssm_out.weight": Matrix(self.width, inner),
        }
