"""A model's name and the settings -> a `LlamaBackend`, with what the settings left open chosen."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from killcord.backend.llama import machine
from killcord.backend.llama.context import LlamaBackend, LlamaEmbedder
from killcord.backend.llama.files import ModelFiles
from killcord.backend.llama.kernels import Kernels
from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.model import LlamaModel, first_cause
from killcord.backend.llama.recommendations import recommended_sampling
from killcord.backend.llama.shortlists import DeviceTopK
from killcord.backend.llama.threads import ThreadGovernor
from killcord.backend.protocol import CROWD, MOST_FILLERS, SHORTLIST, BackendInfo, Embedding
from killcord.backend.quantizing import quantize
from killcord.models import LocalModel, find_model
from killcord.models.gguf_files import part_names
from killcord.values.errors import EngineUnavailable, ModelError
from killcord.values.observer import Report
from killcord.values.settings import DEFAULT_TOKENS, MAX_SEQUENCES, KVType, Settings

_MAX_BATCH = 512
_CPU_TILE = 64  # from which attention works in tiles, about twice as fast
_SMALLEST_POOL = 2048
_LONGEST_EMBEDDED = 8192
_SPARE_IDS = 8
_MOST_SPARE_ID_BYTES = 2**30
_TOKENS_PER_ID = 512
_GUESSED_FLOPS = 1e11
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


@dataclass(frozen=True)
class LlamaLoader:
    model: str | os.PathLike[str] | LocalModel

    def load(self, settings: Settings, report: Report) -> LlamaBackend:
        local = self.model if isinstance(self.model, LocalModel) else find_model(self.model, report, quantize)
        paths = [local.path.with_name(name) for name in part_names(local.path.name)]
        try:
            return _load(local.name, paths, settings, report)
        except (ModelError, EngineUnavailable) as cause:
            error = ModelError(message := str(cause))
            for path in paths:
                message = message.replace(str(path), "the model's file")
            error.without_paths = message
            raise error from None


def _load(name: str, paths: list[Path], settings: Settings, report: Report) -> LlamaBackend:
    with ExitStack() as resources:
        files = ModelFiles(paths)
        resources.callback(files.close)
        with files.unchanged():
            model = LlamaModel(name, files, settings.gpu_layers, report)
            resources.callback(model.close)
        tokenizer = model.tokenizer()
        if tokenizer is None or not (model.generates_text or model.embeds):
            raise ModelError(f"{name} ({model.description}) neither generates text nor embeds it")
        if len(suppressed := model.suppressed_tokens) == tokenizer.size:
            raise ModelError(f"{name} suppresses every token of its vocabulary")
        threads = settings.threads or machine.cores()
        top_k = DeviceTopK()
        resources.callback(top_k.free)
        shortlists = _wants_shortlists(model, settings) and tokenizer.size > SHORTLIST
        context, pool = _open_context(model, settings, threads, top_k if shortlists else None)
        resources.callback(llama_cpp.llama_free, context)
        kernels = None
        if not model.on_gpu:
            with files.unchanged():
                resources.callback((kernels := Kernels(model.handle, files, model.expert_share)).close)
        governor = None if settings.threads or model.all_on_gpu else ThreadGovernor(threads, machine.cpus())
        ids = llama_cpp.llama_n_seq_max(context) - _own_ids(model, settings.slots)
        own_ids = range(ids, llama_cpp.llama_n_seq_max(context))
        dimensions = llama_cpp.llama_model_n_embd_out(model.handle)
        device = "GPU" if model.on_gpu else "CPU"
        info = BackendInfo(
            name=name,
            description=f"{model.description} on the {device}, {threads} threads, {settings.kv_type} KV",
            trained_ctx=min(model.context_length, llama_cpp.llama_n_ctx_seq(context)),
            kv_tokens=pool,
            max_batch=llama_cpp.llama_n_batch(context),
            sequence_ids=ids,
            filler_ids=own_ids if len(own_ids) == MOST_FILLERS else (),
            can_export=bool(own_ids),
            can_fork=model.can_fork,
            # An interrupt spoils recurrent state, also that of sequences outside the step.
            interruptible=not (model.on_gpu or model.embeds) and model.attends_to_everything,
            draft_batch=ids if model.attends_to_everything else 0,
            needs_checkpoints=not model.attends_to_everything and not model.embeds,
            window=model.window,
            spare_bytes=machine.spare_memory(model.mapped_bytes),
            chat_template=model.chat_template,
            guessed_token_seconds=2 * llama_cpp.llama_model_n_params(model.handle) / _GUESSED_FLOPS,
            tile=1 if model.on_gpu else _CPU_TILE,
            embedding=Embedding(dimensions, *tokenizer.wrapping()) if model.embeds else None,
            mixing_is_dear=not model.on_gpu and not model.stateful,
            shortlists=top_k.was_accepted(),
            sampling=recommended_sampling(name, model.metadata),
            suppressed_tokens=suppressed,
        )
        return (LlamaEmbedder if model.embeds else LlamaBackend)(
            context,
            tokenizer,
            info,
            top_k,
            governor,
            kernels,
            files,
            _layout(model, settings, context),
            resources.pop_all(),
        )


def _wants_shortlists(model: LlamaModel, settings: Settings) -> bool:
    """They cost three more rows of logits for each sequence id."""
    asked = model.all_on_gpu if settings.device_sampling is None else settings.device_sampling
    return asked and not model.embeds and settings.slots >= CROWD


def _open_context(
    model: LlamaModel, settings: Settings, threads: int, top_k: DeviceTopK | None
) -> tuple[llama_cpp.llama_context_p, int]:
    params = llama_cpp.llama_context_default_params()
    params.n_batch = params.n_ubatch = _MAX_BATCH
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = _KV_TYPES[settings.kv_type][0]
    params.flash_attn_type = _FLASH_ATTENTION[settings.flash_attention]
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    for pool in _pool_sizes(model, settings):
        ids = _sequence_ids(model, settings.slots, pool) + _own_ids(model, settings.slots)
        params.n_seq_max = params.n_outputs_max = min(ids, MAX_SEQUENCES)
        # A parked sequence keeps one window cell. And llama.cpp would shrink the batch to the pool.
        params.n_ctx = max(pool + (params.n_seq_max if model.window else 0), _MAX_BATCH)
        if model.embeds:
            params.embeddings = True
            # llama.cpp aborts unless such a batch divides evenly among the sequences.
            params.n_ctx += -params.n_ctx % params.n_seq_max
            params.n_batch = params.n_ubatch = params.n_outputs_max = params.n_ctx
        if top_k:
            top_k.include_in(params)
        with captured_errors() as errors:
            if context := llama_cpp.llama_init_from_model(model.handle, params):
                return context, pool
    raise ModelError(f"cannot set up the model with a pool of {pool} tokens: {first_cause(errors)}")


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
    """Beyond the cache's: those of the fillers, or else one through which cells are copied."""
    if model.can_fork and not model.on_gpu and 1 < slots < MAX_SEQUENCES - MOST_FILLERS:
        return MOST_FILLERS
    return int(not model.embeds and slots < MAX_SEQUENCES - 1)


def _layout(model: LlamaModel, settings: Settings, context: llama_cpp.llama_context_p) -> str:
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
