"""Makes the plan for a model before it is loaded, by setting it up without its weights and its memory."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import llama_cpp

from killcord.backend.fitting import Fitter, Footprint, ModelFacts, Placement, added
from killcord.backend.llama import devices, lazy_pool, pairing, params
from killcord.backend.llama.files import ModelFiles
from killcord.backend.llama.footprints import can_measure, footprints
from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.model import LlamaModel, first_cause
from killcord.backend.llama.shortlists import DeviceTopK
from killcord.backend.protocol import CROWD, SHORTLIST
from killcord.models.gguf_files import part_names
from killcord.values.errors import ModelError
from killcord.values.memory_plan import DeviceShare, MemoryPlan
from killcord.values.observer import Progress, Report
from killcord.values.settings import AGENT_TOKENS, LocalModel, Settings

logger = logging.getLogger("killcord.models")


def parts_of(local: LocalModel) -> list[Path]:
    return [local.path.with_name(name) for name in part_names(local.path.name)]


class Planned:
    """A model and any `helper`, its MTP head or draft model. The same calls set them up for real."""

    def __init__(self, settings: Settings, report: Report) -> None:
        self.settings = settings
        self.devices = devices.usable_devices(settings)
        self._report = report
        self._outlines: dict[object, LlamaModel] = {}

    def make(
        self, local: LocalModel, helper: LocalModel | None, files: ExitStack, helpers: ExitStack
    ) -> None:
        """The two stacks take the files of the model and of the helper."""
        lazy_pool.install()
        self._local, self._helper, self._files = local, helper, _opened(local, files)
        self._helper_files: ModelFiles | None = None
        with ExitStack() as self._resources:
            model = self._outline(None, self.settings.cpu_moe_layers or 0)
            has_a_use = model.vocabulary and (model.generates_text or model.embeds)
            if not has_a_use or pairing.is_only_a_head(model):
                raise ModelError(f"{local.name} ({model.description}) neither generates text nor embeds it")
            self._guesser = self._find_guesser(model, helpers)
            # A position beyond a learnt table of them would abort the process.
            is_stretchable = "position_embd.weight" not in self._files.tensors
            self.length = model.stretched_length(self.settings) if is_stretchable else model.context_length
            self._layers = model.layers
            self._fit(model)

    @property
    def has_guesser(self) -> bool:
        return self._guesser is not None

    @property
    def is_all_on_gpu(self) -> bool:
        return self._is_all_on_gpu(self.placement)

    def load_model(self, resources: ExitStack) -> LlamaModel:
        wanted = self._model_params(self.placement.layers, self.placement.host_experts)
        wanted.use_extra_bufts = not self.placement.is_paged
        return resources.enter_context(_loaded(self._local.name, self._files, wanted, self._report))

    def load_guesser(self, model: LlamaModel, resources: ExitStack) -> LlamaModel:
        if not (self._helper and self._helper_files):
            return model
        return self._helper_model(self._helper, self._helper_files, self.placement, resources, self._report)

    def open_context(
        self, model: LlamaModel, placement: Placement, top_k: DeviceTopK
    ) -> llama_cpp.llama_context_p:
        wanted = params.context_params(
            self.settings, placement, has_window=bool(model.window), embeds=model.embeds
        )
        if self._wants_shortlists(model, placement):
            top_k.include_in(wanted)
        return _context(model, wanted)

    def open_follower(
        self, guesser: LlamaModel, placement: Placement, leader: llama_cpp.llama_context_p
    ) -> llama_cpp.llama_context_p:
        wanted = params.follower_params(self.settings, placement)
        if self.guesser_is_head:
            wanted.ctx_type, wanted.ctx_other = llama_cpp.LLAMA_CONTEXT_TYPE_MTP, leader
            params.with_rope(wanted, self.settings)
        return _context(guesser, wanted)

    def go_without(self, error: ModelError) -> None:
        """A head that nobody asked for must not keep its model from running."""
        if self.settings.draft is not None:
            raise error
        logger.warning("The MTP head is not used: %s", error)
        self._guesser = None

    def _find_guesser(self, model: LlamaModel, helpers: ExitStack) -> LlamaModel | None:
        self.guesser_is_head = True
        if model.embeds or not self._helper:
            return model if self.settings.drafts and pairing.has_head(model) else None
        try:
            self._helper_files = _opened(self._helper, helpers)
            guesser = self._helper_model(self._helper, self._helper_files, None, self._resources, None)
            pairing.check(model, guesser)
        except ModelError as error:
            self.go_without(error)
            return None
        self.guesser_is_head = pairing.is_only_a_head(guesser)
        return guesser

    def _fit(self, model: LlamaModel) -> None:
        settings, ram, memories = self.settings, devices.ram(), [device.memory for device in self.devices]
        unfitted: tuple[str, ...] = ()
        if not can_measure():
            settings = replace(
                settings, ctx=settings.ctx or min(settings.kv_tokens or AGENT_TOKENS, AGENT_TOKENS)
            )
            unfitted = ("this build of llama.cpp tells no sizes, so nothing is fitted (--ctx, --gpu-layers)",)
        facts = self._facts(model)
        fitted = Fitter(facts, settings, memories, ram, self._measure).fit()
        self.placement, self.id_bytes = placement, _ = fitted.placement, fitted.id_bytes
        layers = [*(placement.layers or [0] * len(memories)), self._layers - sum(placement.layers)]
        shares = [
            DeviceShare(memory.name, count, *footprint, memory.room)
            for memory, count, footprint in zip([*memories, ram], layers, fitted.footprints, strict=True)
        ]
        in_ram = (share for share, memory in zip(shares, [*memories, ram], strict=True) if memory.is_in_ram)
        self.spare_bytes = max(0, ram.room - shares[-1].total - sum(share.total for share in in_ram))
        self.plan = MemoryPlan(
            description=model.description + self._guesser_note(),
            shares=tuple(shares),
            host_expert_layers=placement.host_experts if placement.layers and any(facts.experts) else 0,
            ctx=min(settings.ctx or self.length, self.length, placement.pool),
            kv_tokens=placement.pool,
            slots=placement.slots,
            sequence_ids=placement.ids,
            batch=placement.batch,
            given_up=fitted.given_up + unfitted,
        )

    def _guesser_note(self) -> str:
        if not self._guesser:
            return ""
        return ", with its MTP head" if self.guesser_is_head else f", with drafts by {self._guesser.name}"

    def _facts(self, model: LlamaModel) -> ModelFacts:
        dense, experts = [0] * model.layers, [0] * model.layers
        sizes = self._files.tensors
        for name, size in sizes.items():
            if (layer := re.match(r"blk\.(\d+)\.", name)) and int(layer[1]) < model.layers:
                (experts if re.search(params.EXPERTS, name) else dense)[int(layer[1])] += size
        dense[-1] += sizes.get("output.weight", sizes.get("token_embd.weight", 0))
        return ModelFacts(
            model.name,
            self.length,
            dense,
            experts,
            has_window=bool(model.window) and not model.embeds,
            has_state=model.stateful,
            can_fork=model.can_fork,
            embeds=model.embeds,
            has_proposer=self.has_guesser,
        )

    def _measure(self, placement: Placement) -> Sequence[Footprint]:
        self._report(Progress(f"Loading {self._local.name}", 0, self._files.size))  # which may end the load
        if not can_measure():
            return [Footprint()] * (len(self.devices) + 1)
        is_first = len(self.devices) <= 1 and sum(placement.layers) == self._layers * len(self.devices)
        model = self._outline(None if is_first else placement.layers, placement.host_experts)
        with ExitStack() as contexts:
            contexts.callback((top_k := DeviceTopK()).free)
            contexts.callback(llama_cpp.llama_free, context := self.open_context(model, placement, top_k))
            found = footprints(context, self.devices)
            if self._guesser:
                found = list(map(added, found, self._measure_guesser(model, placement, context)))
        rows = placement.ids * (4 if self._wants_shortlists(model, placement) else 1)
        found[-1] = added(found[-1], Footprint(compute=4 * model.vocabulary * rows))  # for logits
        return found

    def _measure_guesser(
        self, model: LlamaModel, placement: Placement, leader: llama_cpp.llama_context_p
    ) -> list[Footprint]:
        with ExitStack() as resources:
            guesser = self._guesser if self._helper_files else model
            if self._helper and self._helper_files and self.devices and not any(placement.layers):
                guesser = self._helper_model(self._helper, self._helper_files, placement, resources, None)
            assert guesser
            try:
                resources.callback(
                    llama_cpp.llama_free, context := self.open_follower(guesser, placement, leader)
                )
            except ModelError as error:
                self.go_without(error)
                return [Footprint()] * (len(self.devices) + 1)
            found = footprints(context, self.devices)
        return [one._replace(weights=0) for one in found] if guesser is model else found

    def _outline(self, layers: Sequence[int] | None, host_experts: int) -> LlamaModel:
        if (key := (layers, host_experts)) not in self._outlines:
            outline = _loaded(self._local.name, self._files, self._model_params(layers, host_experts), None)
            self._outlines[key] = self._resources.enter_context(outline)
        return self._outlines[key]

    def _model_params(self, layers: Sequence[int] | None, host_experts: int) -> llama_cpp.llama_model_params:
        wanted = params.model_params(self.settings, self.devices, layers, host_experts)
        wanted.load_mtp = self.settings.drafts and not self._helper
        return wanted

    def _helper_model(
        self,
        helper: LocalModel,
        files: ModelFiles,
        placement: Placement | None,
        resources: ExitStack,
        report: Report | None,
    ) -> LlamaModel:
        """It is small and runs often, so all of it goes on the device with the most room."""
        settings = replace(self.settings, override_tensor=None)
        on_devices = placement is None or any(placement.layers)
        roomiest = sorted(self.devices, key=lambda device: device.memory.room)[-1:]
        wanted = params.model_params(settings, roomiest, None if on_devices else ())
        wanted.load_mtp = True
        return resources.enter_context(_loaded(helper.name, files, wanted, report))

    def _is_all_on_gpu(self, placement: Placement) -> bool:
        keeps_some = placement.host_experts or any(
            name == "CPU" for _, name in self.settings.tensor_overrides
        )
        return sum(placement.layers) == self._layers and not keeps_some

    def _wants_shortlists(self, model: LlamaModel, placement: Placement) -> bool:
        """They cost three more rows of logits for each sequence id."""
        asked = self.settings.device_sampling
        asked = self._is_all_on_gpu(placement) if asked is None else asked
        return asked and not model.embeds and placement.slots >= CROWD and model.vocabulary > SHORTLIST


def _opened(local: LocalModel, resources: ExitStack) -> ModelFiles:
    resources.callback((files := ModelFiles(parts_of(local))).close)
    return files


@contextmanager
def _loaded(
    name: str, files: ModelFiles, wanted: llama_cpp.llama_model_params, report: Report | None
) -> Iterator[LlamaModel]:
    with ExitStack() as resources:
        with files.unchanged():
            resources.callback((model := LlamaModel(name, files, wanted, report)).close)
        yield model


def _context(model: LlamaModel, wanted: llama_cpp.llama_context_params) -> llama_cpp.llama_context_p:
    with captured_errors() as errors:
        context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(model.handle, wanted)
    if context:
        return context
    raise ModelError(
        f"cannot set up {model.name} with a pool of {wanted.n_ctx} tokens: {first_cause(errors)}"
    )
