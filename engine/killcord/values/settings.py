"""What an engine is opened with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from killcord.values.chat_template import not_chat_template
from killcord.values.checks import not_flag, not_integer, not_number, not_text
from killcord.values.errors import InvalidSettings
from killcord.values.observer import Observer, Progress

KVType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]

MAX_SEQUENCES = 256  # llama.cpp has no more ids, and the cache needs one to spare
MAX_TOKENS = 2**24
DEFAULT_TOKENS = 32_768  # the most that `ctx` and `kv_tokens` choose for themselves


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`None` lets the engine choose; `Engine.info` tells what it chose. See docs/library.md."""

    slots: int = 16
    queue: int = 256
    ctx: int | None = None
    kv_tokens: int | None = None
    default_max_tokens: int = 8192
    threads: int | None = None
    gpu_layers: int | None = None
    kv_type: KVType = "f16"
    flash_attention: bool | None = None
    chat_template: str | None = None
    checkpoint_step: int = 256
    checkpoint_bytes: int | None = None
    drafts: bool = True
    device_sampling: bool | None = None
    step_seconds: float = 0.1
    delivery_seconds: float = 0.1
    stall_seconds: float = 30.0
    observer: Observer | None = None
    on_progress: Callable[[Progress], None] | None = None

    def __post_init__(self) -> None:
        complaints = {
            "slots": not_integer(self.slots, 1, MAX_SEQUENCES - 1),
            "queue": not_integer(self.queue, 0),
            "ctx": self.ctx is not None and not_integer(self.ctx, 2, MAX_TOKENS),
            "kv_tokens": self.kv_tokens is not None and not_integer(self.kv_tokens, 2, MAX_TOKENS),
            "default_max_tokens": not_integer(self.default_max_tokens, 1),
            "threads": self.threads is not None and not_integer(self.threads, 1, 512),
            "gpu_layers": self.gpu_layers is not None and not_integer(self.gpu_layers, -1, 2**30),
            "kv_type": self.kv_type not in get_args(KVType) and f"must be one of {get_args(KVType)}",
            "flash_attention": self.flash_attention is not None and not_flag(self.flash_attention),
            "device_sampling": self.device_sampling is not None and not_flag(self.device_sampling),
            "drafts": not_flag(self.drafts),
            "chat_template": self.chat_template is not None
            and (not_text(self.chat_template) or not_chat_template(self.chat_template)),
            "checkpoint_step": not_integer(self.checkpoint_step, 1),
            "checkpoint_bytes": self.checkpoint_bytes is not None and not_integer(self.checkpoint_bytes, 0),
            "step_seconds": not_number(self.step_seconds, 0.001, 3600),
            "delivery_seconds": not_number(self.delivery_seconds, 0, 1),
            "stall_seconds": not_number(self.stall_seconds, 0.001),
        }
        for name, complaint in complaints.items():
            if complaint:
                raise InvalidSettings(f"{name} {complaint}")
        if self.ctx and self.kv_tokens and self.ctx > self.kv_tokens:
            raise InvalidSettings(
                f"ctx ({self.ctx}) is larger than kv_tokens ({self.kv_tokens}): "
                "the longest request must fit in the pool"
            )
