"""What one model is opened with. This is the only place where a setting is declared.

Its `Meta` is its validation. With a description it is also a flag of `killcord serve`, and a variable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from killcord.values.chat_template import not_chat_template
from killcord.values.checks import check_fields
from killcord.values.errors import InvalidRequest, InvalidSettings
from killcord.values.observer import Observer, Progress

KVType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]

MAX_SEQUENCES = 256  # llama.cpp has no more ids, and the cache needs one to spare
MAX_TOKENS = 2**24
DEFAULT_TOKENS = 32_768  # the most that `ctx` and `kv_tokens` choose for themselves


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

    slots: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES - 1, description="Replies that run at once.")] = 16
    queue: Annotated[int, Meta(ge=0, description="Replies that may wait; the next gets 429.")] = 256
    ctx: Annotated[
        int | None,
        Meta(
            ge=2, le=MAX_TOKENS, description="The longest request, in tokens. Default: the model's, to 32768."
        ),
    ] = None
    kv_tokens: Annotated[
        int | None,
        Meta(ge=2, le=MAX_TOKENS, description="The pool that all requests share. Default: 32768 if it fits."),
    ] = None
    default_max_tokens: Annotated[int, Meta(ge=1, description="The cap on a reply that names none.")] = 8192
    threads: Annotated[
        int | None, Meta(ge=1, le=512, description="Compute threads. Default: one for each free core.")
    ] = None
    gpu_layers: Annotated[
        int | None, Meta(ge=-1, le=2**30, description="Layers on the GPU. Default: all.")
    ] = None
    kv_type: Annotated[KVType, Meta(description="The number format of the pool.")] = "f16"
    flash_attention: Annotated[bool | None, Meta(description="llama.cpp's quicker attention.")] = None
    device_sampling: Annotated[
        bool | None, Meta(description="Pick a crowd's likeliest tokens on the GPU.")
    ] = None
    chat_template: Annotated[
        str | None, Meta(description="A Jinja file, in place of the model's own.", extra={"from_file": True})
    ] = None
    checkpoint_step: Annotated[
        int, Meta(ge=1, description="Tokens between checkpoints, where a model needs them.")
    ] = 256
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
        Meta(min_length=1, description="A small model with the same vocabulary, to guess tokens with."),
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
        if self.ctx and self.kv_tokens and self.ctx > self.kv_tokens:
            raise InvalidSettings(
                f"ctx ({self.ctx}) is larger than kv_tokens ({self.kv_tokens}): "
                "the longest request must fit in the pool"
            )

    @property
    def wants_head(self) -> bool:
        """The model's MTP head, if it has one. A draft model takes its place."""
        return self.drafts and self.draft is None
