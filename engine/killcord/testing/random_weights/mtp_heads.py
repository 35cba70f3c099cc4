"""Architectures with an MTP head, which guesses from a token and the hidden state before it."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar

from gguf import GGUFWriter

from killcord.testing.random_weights.architectures import Gemma3Shape, Qwen35Shape, Shape, norm_weights
from killcord.testing.random_weights.tensors import Codebook, Matrix, NearIdentity, Tensors, Uniform


@dataclass(frozen=True, kw_only=True)
class Qwen35MtpShape(Qwen35Shape):
    """Its head is often right, since for trunk and head alike a token's embedding points to the next id.

    The context often outweighs that: in the head, by the hidden state and the earlier cells. The gains are
    chosen for the vocabulary of bytes. Among more tokens, the head is right less often.
    """

    has_trunk: bool
    has_head: bool

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        if self.has_head:
            writer.add_nextn_predict_layers(1)

    def tensors(self, token_count: int) -> Tensors:
        return {
            **super().tensors(token_count),
            "token_embd.weight": Codebook(token_count, self.width, gain=0.65 * math.sqrt(self.width)),
            "output.weight": Codebook(token_count, self.width, gain=4, shift=1),
            **(self._blocks([self.layers]) if self.has_head else {}),
        }

    def left_out(self) -> Collection[str]:
        return () if self.has_trunk else self._blocks(range(self.layers))

    def files(self, head_apart: bool) -> tuple[Shape, Shape | None]:
        if head_apart:
            return replace(self, has_head=False), replace(self, has_trunk=False)
        return self, None

    def _block_count(self) -> int:
        return self.layers + self.has_head

    def _layer(self, index: int) -> Tensors:
        if index < self.layers:
            return super()._layer(index)
        norm = norm_weights(self.width)
        return {
            **self._attention(),
            # Sharp attention, or the mean of many cells would be next to nothing.
            "attn_q_norm.weight": norm_weights(self.head_size, gain=3),
            "attn_output.weight": Matrix(self.width, self.heads * self.head_size, gain=4),
            "post_attention_norm.weight": norm,
            **self._feed_forward(),
            "ffn_down.weight": Matrix(self.width, self.feed_forward),
            "nextn.eh_proj.weight": NearIdentity(self.width, 2 * self.width, gain=2.8),
            "nextn.enorm.weight": norm,
            "nextn.hnorm.weight": norm,
            "nextn.shared_head_norm.weight": norm,
        }


@dataclass(frozen=True, kw_only=True)
class _Gemma4Layers(Gemma3Shape):
    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_key_length_swa(self.head_size)
        writer.add_value_length_swa(self.head_size)

    def tensors(self, token_count: int) -> Tensors:
        return {**super().tensors(token_count), "rope_freqs.weight": Uniform((self.head_size // 2,), 1, 1)}

    def _window_pattern(self) -> list[bool]:
        return [(index + 1) % self.global_every != 0 for index in range(self.layers)]

    def _layer(self, index: int) -> Tensors:
        return {
            **super()._layer(index),
            # Gemma 4 leaves it to the weights to scale the scores.
            "attn_q_norm.weight": norm_weights(self.head_size, gain=1 / math.sqrt(self.head_size)),
            "layer_output_scale.weight": norm_weights(1),
        }


@dataclass(frozen=True, kw_only=True)
class Gemma4Shape(_Gemma4Layers):
    """Its head reads the cells of the last two layers, which must be a window layer and a global one."""

    architecture: ClassVar[str] = "gemma4"

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_embedding_length_per_layer_input(0)

    def files(self, head_apart: bool) -> tuple[Shape, Shape | None]:
        narrow = {"layers": 2, "global_every": 2, "width": self.width // 2}
        return self, _Gemma4AssistantShape(**vars(self) | narrow, trunk_width=self.width)


@dataclass(frozen=True, kw_only=True)
class _Gemma4AssistantShape(_Gemma4Layers):
    """It has no keys or values of its own, and is right only by chance."""

    architecture: ClassVar[str] = "gemma4-assistant"
    trunk_width: int

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_embedding_length_out(self.trunk_width)
        writer.add_nextn_predict_layers(self.layers)

    def tensors(self, token_count: int) -> Tensors:
        return {
            **super().tensors(token_count),
            "nextn.pre_projection.weight": Matrix(self.width, 2 * self.trunk_width),
            "nextn.post_projection.weight": Matrix(self.trunk_width, self.width),
        }

    def _attention(self) -> Tensors:
        return {
            name: tensor
            for name, tensor in super()._attention().items()
            if not name.startswith(("attn_k", "attn_v"))
        }
