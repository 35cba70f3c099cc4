"""Opens a model's context, with the sizes that the settings left open chosen."""

import os
from typing import NamedTuple

import llama_cpp

from killcord.backend.llama import machine
from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.model import LlamaModel, first_cause
from killcord.backend.llama.shortlists import DeviceTopK
from killcord.backend.protocol import MOST_FILLERS
from killcord.values.errors import ModelError
from killcord.values.settings import DEFAULT_TOKENS, MAX_SEQUENCES, KVType, Settings

DRAFT_BATCH = 128
_ROLLBACK = 3  # tokens. Each costs every sequence id one more recurrent state.
_MAX_BATCH = 512
_SMALLEST_POOL = 2048
_LONGEST_EMBEDDED = 8192
_SPARE_IDS = 8
_MOST_SPARE_ID_BYTES = 2**30
_TOKENS_PER_ID = 512
# ggml's number for each type, and its bytes for each value.
_KV_TYPES: dict[KVType, tuple[int, float]] = {
    "f32": (0, 4),
    "f16": (1, 2),
    "bf16": (30, 2),
    "q8_0": (8, 34 / 32),
    "q5_1": (7, 24 / 32),
    "q5_0": (6, 22 / 32),
    "q4_1": (3, 20 / 32),
    "q4_0": (2, 18 / 32),
    "iq4_nl": (20, 18 / 32),
}
_FLASH_ATTENTION = {
    None: llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
}


class OpenContext(NamedTuple):
    handle: llama_cpp.llama_context_p
    pool: int
    sequence_ids: int
    own_ids: range


def open_context(
    model: LlamaModel, settings: Settings, top_k: DeviceTopK | None, *, rolls_back: bool
) -> OpenContext:
    """With `rolls_back`, it keeps recurrent states for a short draft, if there is room."""
    own = _own_ids(model, settings.slots)
    for pool in _pool_sizes(model, settings):
        params = _context_params(settings)
        ids = min(_sequence_ids(model, settings.slots, pool) + own, MAX_SEQUENCES)
        params.n_seq_max, params.n_outputs_max = ids, max(ids, DRAFT_BATCH if settings.drafts else 0)
        # A parked sequence keeps one window cell. And llama.cpp would shrink the batch to the pool.
        params.n_ctx = max(pool + (ids if model.window else 0), _MAX_BATCH)
        if model.embeds:
            params.embeddings = True
            # llama.cpp aborts unless such a batch divides evenly among the sequences.
            params.n_ctx += -params.n_ctx % ids
            params.n_batch = params.n_ubatch = params.n_outputs_max = params.n_ctx
        is_affordable = _ROLLBACK * ids * model.state_bytes <= machine.spare_memory(model.mapped_bytes) // 4
        for params.n_rs_seq in (_ROLLBACK, 0) if rolls_back and model.stateful and is_affordable else (0,):
            if top_k:
                top_k.include_in(params)
            with captured_errors() as errors:
                if handle := llama_cpp.llama_init_from_model(model.handle, params):
                    return OpenContext(handle, pool, ids - own, range(ids - own, ids))
    raise ModelError(f"cannot set up the model with a pool of {pool} tokens: {first_cause(errors)}")


def open_follower(
    model: LlamaModel, settings: Settings, leader: OpenContext, *, is_head: bool
) -> OpenContext:
    """For a proposer. It has the leader's ids, and room for its own guesses."""
    params = _context_params(settings)
    params.n_seq_max = params.n_outputs_max = leader.own_ids.stop
    params.n_ctx = llama_cpp.llama_n_ctx(leader.handle) + _MAX_BATCH
    if is_head:
        params.ctx_type, params.ctx_other = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, leader.handle
    with captured_errors() as errors:
        if handle := llama_cpp.llama_init_from_model(model.handle, params):
            return leader._replace(handle=handle)
    raise ModelError(f"cannot set up {model.name} for drafts: {first_cause(errors)}")


def _context_params(settings: Settings) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_batch = params.n_ubatch = _MAX_BATCH
    params.n_threads = params.n_threads_batch = settings.threads or machine.cores()
    params.type_k = params.type_v = _KV_TYPES[settings.kv_type][0]
    params.flash_attn_type = _FLASH_ATTENTION[settings.flash_attention]
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    return params


def _sequence_ids(model: LlamaModel, slots: int, pool: int) -> int:
    """Each id that no slot needs can keep a conversation. It costs rows of logits, and any state."""
    if not model.can_fork:
        return slots + 1
    own_bytes = model.state_bytes + 2 * model.window * model.kv_values_per_token
    affordable = min(machine.spare_memory(model.mapped_bytes) // 16, _MOST_SPARE_ID_BYTES) // max(
        own_bytes, 1
    )
    return max(min(pool // _TOKENS_PER_ID, slots + affordable), slots + _SPARE_IDS)


def _own_ids(model: LlamaModel, slots: int) -> int:
    """Beyond the cache's: for fillers and marks, and one of them for copying cells through."""
    if model.can_fork and 1 < slots < MAX_SEQUENCES - MOST_FILLERS:
        return MOST_FILLERS
    return int(not model.embeds and slots < MAX_SEQUENCES - 1)


def layout(model: LlamaModel, settings: Settings, context: llama_cpp.llama_context_p) -> str:
    """All but the weights that decides what a cell holds."""
    is_stretched = 0 < model.unscaled_context_length < llama_cpp.llama_n_ctx_seq(context)
    rotation = os.environ.get("LLAMA_ATTN_ROT_DISABLE")
    return f"{settings.kv_type} {settings.flash_attention} {model.on_gpu} {is_stretched} {rotation}"


def _pool_sizes(model: LlamaModel, settings: Settings) -> list[int]:
    """The sizes to try, the largest first. A GPU refuses one that does not fit.

    The system lends memory that it does not have, and kills the process later, so there we estimate.
    """
    if model.embeds:  # Nothing outlasts a step, so the pool is one batch, which must hold any one input.
        return [max(_MAX_BATCH, min(settings.ctx or _LONGEST_EMBEDDED, model.context_length))]
    token_bytes = 0 if model.on_gpu else model.kv_values_per_token * _KV_TYPES[settings.kv_type][1]
    total = machine.total_memory()
    least = settings.kv_tokens or max(_SMALLEST_POOL, min(settings.ctx or 0, model.context_length))
    if model.attends_to_everything and least * token_bytes > total:
        raise ModelError(
            f"a pool of {least} tokens needs {least * token_bytes / 2**30:.1f} GiB, and this machine "
            f"has {total / 2**30:.1f} GiB: lower --kv-tokens or --ctx"
        )
    if settings.kv_tokens:
        return [settings.kv_tokens]
    spare = machine.spare_memory(model.mapped_bytes)
    halvings = (DEFAULT_TOKENS >> shift for shift in range(DEFAULT_TOKENS.bit_length()))
    return [*(pool for pool in halvings if pool > least and pool * token_bytes <= spare / 2), least]
