"""A model's name and the settings -> a backend, with a proposer if there is one to be had."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import llama_cpp

from killcord.backend.draft_model import DraftModel
from killcord.backend.following import ProposingBackend
from killcord.backend.llama import machine, pairing, sizing
from killcord.backend.llama.context import LlamaBackend, LlamaEmbedder
from killcord.backend.llama.files import ModelFiles
from killcord.backend.llama.kernels import Kernels
from killcord.backend.llama.model import LlamaModel
from killcord.backend.llama.mtp import MtpHead, SharingMtpHead
from killcord.backend.llama.recommendations import recommended_sampling
from killcord.backend.llama.shortlists import DeviceTopK
from killcord.backend.llama.sizing import OpenContext
from killcord.backend.llama.threads import ThreadGovernor
from killcord.backend.llama.tokenizer import LlamaTokenizer
from killcord.backend.protocol import CROWD, MOST_FILLERS, SHORTLIST, Backend, BackendInfo, Embedding
from killcord.backend.quantizing import quantize
from killcord.models import LocalModel, find_model
from killcord.models.gguf_files import part_names
from killcord.values.errors import EngineUnavailable, ModelError
from killcord.values.observer import Report
from killcord.values.settings import Settings

logger = logging.getLogger("killcord.models")

_CPU_TILE = 64  # from which attention works in tiles, about twice as fast
_GUESSED_FLOPS = 1e11


@dataclass(frozen=True)
class LlamaLoader:
    model: str | os.PathLike[str] | LocalModel

    def load(self, settings: Settings, report: Report) -> Backend:
        local = _found(self.model, report, with_head=settings.wants_head)
        helper = LocalModel(local.head.stem, local.head) if settings.wants_head and local.head else None
        if settings.draft is not None:
            helper = _found(settings.draft, report, with_head=False)
        try:
            return _Loading(settings, report).backend(local, helper)
        except (ModelError, EngineUnavailable) as cause:
            error = ModelError(message := str(cause))
            for path in _parts(local) + (_parts(helper) if helper else []):
                message = message.replace(str(path), "the model's file")
            error.without_paths = message
            raise error from None


def _found(model: str | os.PathLike[str] | LocalModel, report: Report, *, with_head: bool) -> LocalModel:
    return (
        model if isinstance(model, LocalModel) else find_model(model, report, quantize, with_head=with_head)
    )


def _parts(local: LocalModel) -> list[Path]:
    return [local.path.with_name(name) for name in part_names(local.path.name)]


class _Loading:
    def __init__(self, settings: Settings, report: Report) -> None:
        self._settings = settings
        self._report = report
        self._threads = settings.threads or machine.cores()
        self._governor = None if settings.threads else ThreadGovernor(self._threads, machine.cpus())

    def backend(self, local: LocalModel, helper: LocalModel | None) -> Backend:
        """The `helper` is a draft model or an MTP head."""
        settings = self._settings
        with ExitStack() as resources, ExitStack() as helpers:
            model = self._weights(local, resources, with_head=settings.drafts and not helper)
            tokenizer = model.tokenizer()
            if (
                tokenizer is None
                or not (model.generates_text or model.embeds)
                or pairing.is_only_a_head(model)
            ):
                raise ModelError(f"{local.name} ({model.description}) neither generates text nor embeds it")
            if len(model.suppressed_tokens) == tokenizer.size:
                raise ModelError(f"{local.name} suppresses every token of its vocabulary")
            guesser = self._guesser(model, helper, helpers)
            top_k = DeviceTopK()
            resources.callback(top_k.free)
            shortlists = _wants_shortlists(model, settings) and tokenizer.size > SHORTLIST
            context = sizing.open_context(
                model, settings, top_k if shortlists else None, rolls_back=bool(guesser)
            )
            backend = self._backend(model, tokenizer, context, top_k, resources.pop_all())
            resources.callback(backend.close)
            whole: Backend = backend
            if guesser:
                try:
                    whole = self._paired(backend, model, context, guesser, helpers)
                except ModelError as error:
                    self._go_without(error)
            # The system holds a writer back for only so long.
            model.files.on_write = lambda: whole.set_interrupt(True)
            resources.pop_all()
            return whole

    def _guesser(
        self, model: LlamaModel, helper: LocalModel | None, resources: ExitStack
    ) -> LlamaModel | None:
        if model.embeds or not helper:
            return model if self._settings.drafts and pairing.has_head(model) else None
        try:
            pairing.check(model, guesser := self._weights(helper, resources, with_head=True))
        except ModelError as error:
            self._go_without(error)
            return None
        return guesser

    def _go_without(self, error: ModelError) -> None:
        """A head that nobody asked for must not keep its model from running."""
        if self._settings.draft is not None:
            raise error
        logger.warning("The MTP head is not used: %s", error)

    def _paired(
        self,
        backend: LlamaBackend,
        model: LlamaModel,
        leader: OpenContext,
        guesser: LlamaModel,
        resources: ExitStack,
    ) -> Backend:
        is_head, cost = guesser is model or pairing.is_only_a_head(guesser), pairing.cost(model, guesser)
        context = sizing.open_follower(guesser, self._settings, leader, is_head=is_head)
        if is_head:
            resources.callback(llama_cpp.llama_free, context.handle)
            kind = SharingMtpHead if llama_cpp.llama_get_ctx_other(context.handle) else MtpHead
            head = backend.beside(context.handle, guesser.files, resources.pop_all())
            backend.info = replace(backend.info, description=f"{backend.info.description}, MTP head")
            return ProposingBackend(backend, kind(head, backend, cost))
        tokenizer = guesser.tokenizer()
        assert tokenizer
        small = self._backend(guesser, tokenizer, context, DeviceTopK(), resources.pop_all())
        backend.info = replace(
            backend.info, description=f"{backend.info.description}, drafts by {guesser.name}"
        )
        return ProposingBackend(backend, DraftModel(small, backend.tokenizer.size, cost))

    def _weights(self, local: LocalModel, resources: ExitStack, *, with_head: bool) -> LlamaModel:
        files = ModelFiles(_parts(local))
        resources.callback(files.close)
        with files.unchanged():
            model = LlamaModel(
                local.name, files, self._settings.gpu_layers, self._report, with_head=with_head
            )
            resources.callback(model.close)
        return model

    def _backend(
        self,
        model: LlamaModel,
        tokenizer: LlamaTokenizer,
        context: OpenContext,
        top_k: DeviceTopK,
        owned: ExitStack,
    ) -> LlamaBackend:
        with owned:
            owned.callback(llama_cpp.llama_free, context.handle)
            kernels = None
            if not model.on_gpu:
                with model.files.unchanged():
                    owned.callback((kernels := Kernels(model.handle, model.files, model.expert_share)).close)
            return (LlamaEmbedder if model.embeds else LlamaBackend)(
                context.handle,
                tokenizer,
                self._info(model, tokenizer, context, top_k),
                top_k,
                None if model.all_on_gpu else self._governor,
                kernels,
                model.files,
                sizing.layout(model, self._settings, context.handle),
                owned.pop_all(),
            )

    def _info(
        self, model: LlamaModel, tokenizer: LlamaTokenizer, context: OpenContext, top_k: DeviceTopK
    ) -> BackendInfo:
        dimensions = llama_cpp.llama_model_n_embd_out(model.handle)
        device, kv_type = "GPU" if model.on_gpu else "CPU", self._settings.kv_type
        has_fillers = not model.on_gpu and len(context.own_ids) == MOST_FILLERS
        return BackendInfo(
            name=model.name,
            description=f"{model.description} on the {device}, {self._threads} threads, {kv_type} KV",
            trained_ctx=min(model.context_length, llama_cpp.llama_n_ctx_seq(context.handle)),
            kv_tokens=context.pool,
            max_batch=llama_cpp.llama_n_batch(context.handle),
            sequence_ids=context.sequence_ids,
            filler_ids=context.own_ids if has_fillers else (),
            can_export=bool(context.own_ids),
            can_fork=model.can_fork,
            # An interrupt spoils recurrent state, also that of sequences outside the step.
            interruptible=not (model.on_gpu or model.embeds) and model.attends_to_everything,
            drafts=pairing.draft_traits(model, context)
            if self._settings.drafts and not model.embeds
            else None,
            needs_checkpoints=not model.attends_to_everything and not model.embeds,
            window=model.window,
            spare_bytes=machine.spare_memory(model.mapped_bytes),
            chat_template=model.chat_template,
            guessed_token_seconds=2 * llama_cpp.llama_model_n_params(model.handle) / _GUESSED_FLOPS,
            tile=1 if model.on_gpu else _CPU_TILE,
            embedding=Embedding(dimensions, *tokenizer.wrapping()) if model.embeds else None,
            mixing_is_dear=not model.on_gpu and not model.stateful,
            shortlists=top_k.was_accepted(),
            sampling=recommended_sampling(model.name, model.metadata),
            suppressed_tokens=model.suppressed_tokens,
        )


def _wants_shortlists(model: LlamaModel, settings: Settings) -> bool:
    """They cost three more rows of logits for each sequence id."""
    asked = model.all_on_gpu if settings.device_sampling is None else settings.device_sampling
    return asked and not model.embeds and settings.slots >= CROWD
