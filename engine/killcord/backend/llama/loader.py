"""A model's name and the settings -> a backend, with a proposer if there is one to be had."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import llama_cpp

from killcord.backend.draft_model import DraftModel
from killcord.backend.following import ProposingBackend
from killcord.backend.llama import machine, pairing, params
from killcord.backend.llama.context import LlamaBackend, LlamaEmbedder
from killcord.backend.llama.kernels import Kernels
from killcord.backend.llama.model import LlamaModel
from killcord.backend.llama.mtp import MtpHead, SharingMtpHead
from killcord.backend.llama.planning import Planned, parts_of
from killcord.backend.llama.recommendations import recommended_sampling
from killcord.backend.llama.rpc import watched_load
from killcord.backend.llama.shortlists import DeviceTopK
from killcord.backend.llama.threads import ThreadGovernor
from killcord.backend.llama.tokenizer import LlamaTokenizer
from killcord.backend.protocol import MOST_FILLERS, Backend, BackendInfo, Embedding
from killcord.backend.quantizing import quantize
from killcord.models import find_model
from killcord.values.errors import EngineUnavailable, ModelError
from killcord.values.memory_plan import MemoryPlan
from killcord.values.observer import Report
from killcord.values.settings import LocalModel, Settings

_CPU_TILE = 64  # from which attention works in tiles, about twice as fast
_GUESSED_FLOPS = 1e11


@dataclass(frozen=True)
class LlamaLoader:
    model: str | os.PathLike[str] | LocalModel

    def load(self, settings: Settings, report: Report) -> Backend:
        with self._planned(settings, report) as (planned, resources, helpers):
            return _Loading(planned).backend(resources, helpers)

    def plan(self, settings: Settings, report: Report) -> MemoryPlan:
        with self._planned(settings, report) as (planned, *_):
            return planned.plan

    @contextmanager
    def _planned(self, settings: Settings, report: Report) -> Iterator[tuple[Planned, ExitStack, ExitStack]]:
        planned = Planned(settings, report)  # A bad device is refused before a download.
        local = _found(self.model, report, with_head=settings.wants_head)
        helper = LocalModel(local.head.stem, local.head) if settings.wants_head and local.head else None
        if settings.draft is not None:
            helper = _found(settings.draft, report, with_head=False)
        try:
            with (
                watched_load(settings.rpc_workers, settings.stall_seconds),
                ExitStack() as resources,
                ExitStack() as helpers,
            ):
                planned.make(local, helper, resources, helpers)
                yield planned, resources, helpers
        except (ModelError, EngineUnavailable) as cause:
            error = ModelError(message := str(cause))
            for path in parts_of(local) + (parts_of(helper) if helper else []):
                message = message.replace(str(path), "the model's file")
            error.without_paths = message
            raise error from None


def _found(model: str | os.PathLike[str] | LocalModel, report: Report, *, with_head: bool) -> LocalModel:
    return (
        model if isinstance(model, LocalModel) else find_model(model, report, quantize, with_head=with_head)
    )


class _Loading:
    def __init__(self, planned: Planned) -> None:
        self._planned = planned
        self._settings = planned.settings
        self._threads = self._settings.threads or machine.cores()
        self._on_gpu = any(planned.placement.layers)
        is_governed = not (self._settings.threads or planned.is_all_on_gpu)
        self._governor = ThreadGovernor(self._threads, machine.cpus()) if is_governed else None

    def backend(self, resources: ExitStack, helpers: ExitStack) -> Backend:
        """It takes over what the stacks hold for the model, and for its head or draft model."""
        planned, model = self._planned, self._planned.load_model(resources)
        if len(model.suppressed_tokens) == model.vocabulary:
            raise ModelError(f"{model.name} suppresses every token of its vocabulary")
        resources.callback((top_k := DeviceTopK()).free)
        context = planned.open_context(model, planned.placement, top_k)
        backend = self._backend(model, context, top_k, resources)
        resources.callback(backend.close)
        whole: Backend = backend
        if planned.has_guesser:
            try:
                whole = self._paired(backend, model, context, helpers)
            except ModelError as error:
                planned.go_without(error)
        # The system holds a writer back for only so long.
        model.files.on_write = lambda: whole.set_interrupt(True)
        resources.pop_all()
        return whole

    def _paired(
        self,
        backend: LlamaBackend,
        model: LlamaModel,
        leader: llama_cpp.llama_context_p,
        resources: ExitStack,
    ) -> Backend:
        guesser = self._planned.load_guesser(model, resources)
        context = self._planned.open_follower(guesser, self._planned.placement, leader)
        cost = pairing.cost(model, guesser)
        if not self._planned.guesser_is_head:
            small = self._backend(guesser, context, DeviceTopK(), resources)
            return ProposingBackend(backend, DraftModel(small, model.vocabulary, cost))
        resources.callback(llama_cpp.llama_free, context)
        kind = SharingMtpHead if llama_cpp.llama_get_ctx_other(context) else MtpHead
        return ProposingBackend(
            backend, kind(backend.beside(context, guesser.files, resources.pop_all()), backend, cost)
        )

    def _backend(
        self, model: LlamaModel, context: llama_cpp.llama_context_p, top_k: DeviceTopK, resources: ExitStack
    ) -> LlamaBackend:
        resources.callback(llama_cpp.llama_free, context)
        kernels, tokenizer = None, model.tokenizer()
        # The file's pages then stay in use too, which must not push the pool or anything else out.
        if not self._on_gpu and model.is_mapped and self._planned.spare_bytes > model.files.size:
            with model.files.unchanged():
                resources.callback((kernels := Kernels(model.handle, model.files, model.expert_share)).close)
        is_stretched = 0 < model.unscaled_context_length < llama_cpp.llama_n_ctx_seq(context)
        return (LlamaEmbedder if model.embeds else LlamaBackend)(
            context,
            tokenizer,
            self._info(model, tokenizer, context, top_k),
            top_k,
            self._governor,
            kernels,
            model.files,
            params.cell_format(self._settings, on_gpu=self._on_gpu, is_stretched=is_stretched),
            resources.pop_all(),
        )

    def _info(
        self,
        model: LlamaModel,
        tokenizer: LlamaTokenizer,
        context: llama_cpp.llama_context_p,
        top_k: DeviceTopK,
    ) -> BackendInfo:
        planned, placement, on_gpu = self._planned, self._planned.placement, self._on_gpu
        own_ids, dimensions = (
            range(placement.sequence_ids, placement.ids),
            llama_cpp.llama_model_n_embd_out(model.handle),
        )
        device = "GPU" if planned.is_all_on_gpu else "GPU and CPU" if on_gpu else "CPU"
        types = "/".join(dict.fromkeys(self._settings.kv_types))
        drafts = pairing.draft_traits(model, context, own_ids, all_on_gpu=planned.is_all_on_gpu)
        return BackendInfo(
            name=model.name,
            description=f"{planned.plan.description} on the {device}, {self._threads} threads, {types} KV",
            trained_ctx=planned.length,
            kv_tokens=placement.pool,
            max_batch=llama_cpp.llama_n_batch(context),
            slots=placement.slots,
            sequence_ids=placement.sequence_ids,
            filler_ids=own_ids if not on_gpu and len(own_ids) == MOST_FILLERS else (),
            can_export=bool(own_ids),
            can_fork=model.can_fork,
            # An interrupt spoils recurrent state, also that of sequences outside the step.
            interruptible=not (on_gpu or model.embeds) and model.attends_to_everything,
            drafts=drafts if self._settings.drafts and not model.embeds else None,
            needs_checkpoints=not model.attends_to_everything and not model.embeds,
            state_bytes=planned.id_bytes,
            window=model.window,
            spare_bytes=planned.spare_bytes,
            chat_template=model.chat_template,
            guessed_token_seconds=2 * llama_cpp.llama_model_n_params(model.handle) / _GUESSED_FLOPS,
            tile=1 if on_gpu else _CPU_TILE,
            embedding=Embedding(dimensions, *tokenizer.wrapping()) if model.embeds else None,
            mixing_is_dear=not on_gpu and not model.stateful,
            shortlists=top_k.was_accepted(),
            sampling=recommended_sampling(model.name, model.metadata),
            suppressed_tokens=model.suppressed_tokens,
            plan=planned.plan,
        )
