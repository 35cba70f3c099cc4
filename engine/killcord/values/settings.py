"""What one model is opened with. This is the only place where a setting is declared.

Its `Meta` is its validation. With a description it is also a flag of `killcord serve`, and a variable.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from killcord.values.chat_template import not_chat_template
from killcord.values.checks import check_fields
from killcord.values.errors import InvalidRequest, InvalidSettings
from killcord.values.observer import Observer, Progress

KVType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]

LoadMode = Literal["none", "mmap", "mlock", "mmap+mlock", "dio"]  # in llama.cpp's order

MAX_SEQUENCES = 256  # llama.cpp has no more ids, and the cache needs one to spare
MAX_TOKENS = 2**24
AGENT_TOKENS = 32_768  # the context that a coding agent needs
DEFAULT_SLOTS = 16


def _meta(description: str, spellings: str = "", **bounds: Any) -> Meta:
    """The other spellings of its flag are llama-server's."""
    return Meta(description=description, extra={"spellings": spellings.split()}, **bounds)


@dataclass(frozen=True)
class LocalModel:
    """`name` is what replies call the model, never a path. `path` is its GGUF, or the first part of it.

    `head` is the GGUF of its MTP head, if that is a file of its own.
    """

    name: str
    path: Path
    head: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`None` lets the engine choose; `Engine.info` tells what it chose."""

    slots: Annotated[
        int | None,
        _meta(
            "Replies that run at once. Default: 16 if they fit.", "-np --parallel", ge=1, le=MAX_SEQUENCES - 1
        ),
    ] = None
    queue: Annotated[int, Meta(ge=0, description="Replies that may wait; the next gets 429.")] = 256
    ctx: Annotated[
        int | None,
        _meta(
            "The longest request, in tokens. Default: the model's if it fits.",
            "-c --ctx-size",
            ge=2,
            le=MAX_TOKENS,
        ),
    ] = None
    kv_tokens: Annotated[
        int | None,
        Meta(
            ge=2,
            le=MAX_TOKENS,
            description="The pool that all requests share. Default: ctx, or 32768 if more.",
        ),
    ] = None
    default_max_tokens: Annotated[
        int | None,
        Meta(ge=1, description="The cap on a reply that names none. Default: 8192, or 32768 with reasoning."),
    ] = None
    threads: Annotated[
        int | None, _meta("Compute threads. Default: one for each free core.", "-t", ge=1, le=512)
    ] = None
    batch: Annotated[
        int | None, _meta("The most tokens in a step.", "-b --batch-size -ub --ubatch-size", ge=128, le=2**15)
    ] = None
    device: Annotated[str | None, _meta("The GPUs to use, such as CUDA0,CUDA1, or none.", "-dev")] = None
    rpc: Annotated[str | None, _meta("HOST:PORT of machines that lend devices, with commas between.")] = None
    gpu_bytes: Annotated[int | None, _meta("The most that is taken of each GPU.", ge=1)] = None
    gpu_layers: Annotated[
        int | None, _meta("Layers on the GPU. Default: all that fit.", "-ngl --n-gpu-layers", ge=-1, le=2**30)
    ] = None
    cpu_moe_layers: Annotated[
        int | None, _meta("First layers whose experts stay in RAM.", "-ncmoe --n-cpu-moe", ge=0, le=1024)
    ] = None
    tensor_split: Annotated[
        str | None,
        _meta("Each GPU's share of the layers, such as 3,1.", "-ts", pattern=r"^\d*\.?\d+([,/]\d*\.?\d+)*\Z"),
    ] = None
    split_mode: Annotated[Literal["none", "layer", "row"], _meta("How GPUs share a model.", "-sm")] = "layer"
    override_tensor: Annotated[list[str] | None, _meta("REGEX=DEVICE: where these tensors go.", "-ot")] = None
    load_mode: Annotated[LoadMode | None, _meta("How the weights are read.", "-lm")] = None
    kv_type: Annotated[KVType, Meta(description="The number format of the pool.")] = "f16"
    k_type: Annotated[KVType | None, _meta("Another one for its keys.", "-ctk --cache-type-k")] = None
    v_type: Annotated[KVType | None, _meta("Another one for its values.", "-ctv --cache-type-v")] = None
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None, _meta("How positions are stretched.")
    ] = None
    rope_scale: Annotated[float | None, _meta("The factor by which they are.", ge=1, le=1024)] = None
    rope_freq_base: Annotated[float | None, _meta("RoPE's base frequency.", ge=1, le=1e12)] = None
    yarn_orig_ctx: Annotated[int | None, _meta("The length before stretching.", ge=2, le=MAX_TOKENS)] = None
    flash_attention: Annotated[bool | None, _meta("llama.cpp's quicker attention.", "-fa --flash-attn")] = (
        None
    )
    device_sampling: Annotated[
        bool | None, Meta(description="Pick a crowd's likeliest tokens on the GPU.")
    ] = None
    chat_template: Annotated[
        str | None, Meta(description="A Jinja file, in place of the model's own.", extra={"from_file": True})
    ] = None
    checkpoint_step: Annotated[
        int | None,
        Meta(ge=1, description="Tokens between checkpoints. Default: 256, or more for large ones."),
    ] = None
    checkpoint_bytes: Annotated[
        int | None,
        Meta(ge=0, description="RAM for the cache, beside the pool. Default: a quarter of the free."),
    ] = None
    cache_dir: Annotated[
        str | PathLike[str] | None,
        Meta(min_length=1, description="A folder in which conversations outlive the process."),
    ] = None
    cache_dir_bytes: Annotated[int, Meta(ge=0, description="The most that it holds.")] = 16 * 2**30
    drafts: Annotated[bool, Meta(description="Compute guessed tokens ahead.")] = True
    draft: Annotated[
        str | PathLike[str] | LocalModel | None,
        _meta(
            "A small model with the same vocabulary, to guess tokens with.", "-md --model-draft", min_length=1
        ),
    ] = None
    step_seconds: Annotated[float, Meta(ge=0.001, le=3600, description="The target for one batch.")] = 0.1
    delivery_seconds: Annotated[
        float, Meta(ge=0, le=1, description="How long tokens in mid-stream may wait for more.")
    ] = 0.1
    stall_seconds: Annotated[float, Meta(ge=0.001, description="A step this long turns health bad.")] = 30.0
    observer: Observer | None = None
    on_progress: Callable[[Progress], None] | None = None

    def __post_init__(self) -> None:
        try:
            check_fields(self)
        except InvalidRequest as error:
            raise InvalidSettings(str(error)) from None
        if self.chat_template is not None and (complaint := not_chat_template(self.chat_template)):
            raise InvalidSettings(f"chat_template {complaint}")
        if self.draft is not None and not self.drafts:
            raise InvalidSettings("a draft model is given, but drafts are turned off")
        if self.tensor_split and not any(self.tensor_shares):
            raise InvalidSettings("tensor_split must give some device a share")
        for pattern, device in self.tensor_overrides:
            if not (pattern and device):
                raise InvalidSettings(f"override_tensor must be REGEX=DEVICE, not {pattern or device!r}")
            try:
                re.compile(pattern)
            except re.error as error:
                raise InvalidSettings(f"override_tensor has a bad regex, {pattern!r}: {error}") from None
        if self.batch and self.slots and self.batch < 2 * self.slots:
            raise InvalidSettings(f"batch ({self.batch}) must be at least twice the slots ({self.slots})")
        if self.ctx and self.kv_tokens and self.ctx > self.kv_tokens:
            raise InvalidSettings(
                f"ctx ({self.ctx}) is larger than kv_tokens ({self.kv_tokens}): "
                "the longest request must fit in the pool"
            )

    @property
    def wants_head(self) -> bool:
        """The model's MTP head, if it has one. A draft model takes its place."""
        return self.drafts and self.draft is None

    @property
    def kv_types(self) -> tuple[KVType, KVType]:
        return self.k_type or self.kv_type, self.v_type or self.kv_type

    @property
    def tensor_shares(self) -> list[float]:
        return list(map(float, re.split("[,/]", self.tensor_split))) if self.tensor_split else []

    @property
    def tensor_overrides(self) -> list[tuple[str, str]]:
        """Each value may hold several, with commas after their devices."""
        each = (
            one for value in self.override_tensor or () for one in re.findall(r".+?=\w+(?:,|\Z)|.+", value)
        )
        return [(pattern, device.rstrip(",")) for pattern, _, device in (one.rpartition("=") for one in each)]

    @property
    def rpc_workers(self) -> list[str]:
        return self.rpc.split(",") if self.rpc else []
