"""Rotary position embeddings, from either form that config.json gives them in."""

from typing import Annotated, Any

import msgspec
import numpy as np
from gguf import GGUFWriter, RopeScalingType

from killcord.models.importer.checkpoint import HfCheckpoint
from killcord.models.importer.tensors import ComputedTensor, Tensor

_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class _RopeConfig(msgspec.Struct):
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_interleaved: bool = False
    partial_rotary_factor: float | None = None


class _Unscaled(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    rope_theta: _Positive


class _Linear(_Unscaled):
    factor: _Positive


class _Llama3(_Unscaled):
    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Positive

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")


class Rope:
    def __init__(self, checkpoint: HfCheckpoint, head_size: int) -> None:
        config = checkpoint.read_json("config.json", _RopeConfig)
        old, new = config.rope_scaling or {}, config.rope_parameters or {}
        if any(old[key] != new[key] for key in old.keys() & new.keys()):
            raise checkpoint.refusal("its rope_scaling and its rope_parameters disagree")
        stated = {"rope_theta": config.rope_theta or 10_000.0, **old, **new}
        rotated_share = stated.pop("partial_rotary_factor", config.partial_rotary_factor)
        if config.rope_interleaved or rotated_share not in (None, 1):
            raise checkpoint.refusal("it sets rope_interleaved or partial_rotary_factor")
        kind = str(stated.pop("rope_type", stated.pop("type", "default")))
        shapes: dict[str, type[_Unscaled]] = {"default": _Unscaled, "linear": _Linear, "llama3": _Llama3}
        if kind not in shapes:
            raise checkpoint.refusal(f"its rope scaling is {kind!r}, not 'linear' or 'llama3'")
        self._settings = checkpoint.convert(stated, shapes[kind], "its rope scaling")
        self._head_size = head_size

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._settings.rope_theta)
        if isinstance(self._settings, _Linear):
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._settings.factor)

    def tensors(self) -> dict[str, Tensor]:
        """Llama 3 slows its slow rotations by `factor`, keeps the fast ones, and blends those between."""
        if not isinstance(rope := self._settings, _Llama3):
            return {}
        frequencies = rope.rope_theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns_in_context = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        speed = np.interp(
            turns_in_context, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1]
        )
        return {"rope_freqs.weight": ComputedTensor((1 / speed).astype(np.float32))}
