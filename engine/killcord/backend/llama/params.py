"""A placement and the settings, in llama.cpp's structs."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import llama_cpp

from killcord.backend.fitting import BATCH, Placement
from killcord.backend.llama import machine
from killcord.backend.llama.devices import Device, buffer_type
from killcord.values.settings import KVType, LoadMode, Settings

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
DRAFT_BATCH = 128
_KV_TYPES: dict[KVType, int] = {  # ggml's numbers
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "q8_0": 8,
    "q5_1": 7,
    "q5_0": 6,
    "q4_1": 3,
    "q4_0": 2,
    "iq4_nl": 20,
}
_FLASH_ATTENTION = {
    None: llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
}


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def model_params(
    settings: Settings, devices: Sequence[Device], layers: Sequence[int] | None, host_experts: int = 0
) -> llama_cpp.llama_model_params:
    """With `layers` None, all are on the devices, shared out by their room."""
    params: Any = llama_cpp.llama_model_default_params()
    devices = devices if layers is None or layers else ()
    params.n_gpu_layers = -1 if layers is None else sum(layers)
    shares = layers or [device.memory.room for device in devices]
    params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*shares)
    params.split_mode = getattr(llama_cpp, f"LLAMA_SPLIT_MODE_{settings.split_mode.upper()}")
    if settings.load_mode:
        params.load_mode = get_args(LoadMode).index(settings.load_mode)
    overrides = [
        _Override(pattern.encode(), buffer_type(name, devices))
        for pattern, name in _overrides(settings, host_experts)
    ]
    # Both lists end with a null. A cast keeps its array alive for as long as the struct.
    params.devices = ctypes.cast(
        (ctypes.c_void_p * (len(devices) + 1))(*(one.handle for one in devices)), ctypes.c_void_p
    )
    params.tensor_buft_overrides = ctypes.cast(
        (_Override * (len(overrides) + 1))(*overrides), ctypes.c_void_p
    )
    return params  # type: ignore[no-any-return]


def _overrides(settings: Settings, host_experts: int) -> Iterator[tuple[str, str]]:
    yield from settings.tensor_overrides
    # With any override llama.cpp stops pipelining GPUs, which takes four times the compute buffers and can
    # gain nothing where a step is one batch.
    yield "^$", "CPU"
    if host_experts:
        yield rf"blk\.({'|'.join(map(str, range(host_experts)))}){EXPERTS}", "CPU"


def context_params(
    settings: Settings, placement: Placement, *, has_window: bool, embeds: bool
) -> llama_cpp.llama_context_params:
    params = follower_params(settings, placement)
    params.n_rs_seq = placement.rollback
    params.n_outputs_max = max(placement.ids, DRAFT_BATCH if settings.drafts else 0)
    # A parked sequence keeps one window cell. And llama.cpp would shrink the batch to the pool.
    params.n_ctx = max(placement.pool + (placement.ids if has_window else 0), placement.batch)
    if embeds:
        params.embeddings = True
        # llama.cpp aborts unless such a batch divides evenly among the sequences.
        params.n_ctx += -params.n_ctx % placement.ids
        params.n_batch = params.n_ubatch = params.n_outputs_max = params.n_ctx
    return with_rope(params, settings)


def follower_params(settings: Settings, placement: Placement) -> llama_cpp.llama_context_params:
    """For a proposer. It has its model's ids, and room for its own guesses."""
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = placement.pool + BATCH
    params.n_batch = params.n_ubatch = placement.batch
    params.n_seq_max = params.n_outputs_max = placement.ids
    params.n_threads = params.n_threads_batch = settings.threads or machine.cores()
    params.type_k, params.type_v = (_KV_TYPES[kind] for kind in settings.kv_types)
    params.flash_attn_type = _FLASH_ATTENTION[settings.flash_attention]
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    return params


def with_rope(params: llama_cpp.llama_context_params, settings: Settings) -> llama_cpp.llama_context_params:
    """A zero leaves a value to the model."""
    if settings.rope_scaling:
        params.rope_scaling_type = getattr(
            llama_cpp, f"LLAMA_ROPE_SCALING_TYPE_{settings.rope_scaling.upper()}"
        )
    params.rope_freq_scale = 1 / settings.rope_scale if settings.rope_scale else 0
    params.rope_freq_base, params.yarn_orig_ctx = settings.rope_freq_base or 0, settings.yarn_orig_ctx or 0
    return params


def cell_format(settings: Settings, *, on_gpu: bool, is_stretched: bool) -> str:
    """All but the weights that decides what a cell holds."""
    rope = (settings.rope_scaling, settings.rope_scale, settings.rope_freq_base, settings.yarn_orig_ctx)
    types, rotation = "/".join(dict.fromkeys(settings.kv_types)), os.environ.get("LLAMA_ATTN_ROT_DISABLE")
    return f"{types} {settings.flash_attention} {on_gpu} {is_stretched} {rotation}{rope if any(rope) else ''}"
