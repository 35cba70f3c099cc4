"""Puts an engine together."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import trio

from killcord.backend.protocol import Backend, Loader
from killcord.backend.quantizing import quantize
from killcord.grammar.vocabulary import Vocabulary
from killcord.models import LocalModel, find_model
from killcord.prompting.prompts import Prompter
from killcord.runtime.disk import DiskTier
from killcord.runtime.engine import Engine
from killcord.runtime.loading import run_slow
from killcord.runtime.preparer import Preparer
from killcord.runtime.runtime import Runtime
from killcord.runtime.worker import Worker
from killcord.scheduling.scheduler import Scheduler
from killcord.values.memory_plan import MemoryPlan
from killcord.values.observer import Observer, Progress, Report
from killcord.values.requests import Sampling
from killcord.values.settings import Settings
from killcord.values.status import EngineInfo

if TYPE_CHECKING:
    from killcord.backend.llama.loader import LlamaLoader

logger = logging.getLogger("killcord")

Model = str | os.PathLike[str] | LocalModel | Loader
_Options = ParamSpec("_Options")
_CAP, _REASONING_CAP = 8192, 32768


class _Opening:
    """A class, not a generator, so that Ctrl-C cannot land between starting the worker and owning it."""

    def __init__(self, model: Model, make_settings: Callable[[], Settings]) -> None:
        self._model = model
        self._make_settings = make_settings

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Engine:
        settings = self._make_settings()
        loader = self._model if isinstance(self._model, Loader) else _llama(self._model)
        backend, disk = await run_slow(
            partial(_load, loader, settings), settings.on_progress, lambda late: late[0].close()
        )
        try:
            self._engine = Engine(_start(backend, disk, settings))
        except BaseException:
            backend.close()
            raise
        return self._engine

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        await self._engine.aclose()


def _opener(
    make_settings: Callable[_Options, Settings],
) -> Callable[Concatenate[Model, _Options], AbstractAsyncContextManager[Engine]]:
    """Gives `open_engine` the keyword arguments of `Settings`, so that they are declared once."""

    def open_engine(model: Model, /, *args: _Options.args, **options: _Options.kwargs) -> _Opening:
        """Load a GGUF file, a Hugging Face `repo[:quant]` or a safetensors folder. See `Settings`."""
        return _Opening(model, partial(make_settings, *args, **options))

    return open_engine


open_engine = _opener(Settings)


async def fetch_model(
    model: str | os.PathLike[str],
    on_progress: Callable[[Progress], None] | None = None,
    *,
    with_head: bool = True,
) -> LocalModel:
    """Download or import a model if need be, without loading it. `open_engine` takes the result."""
    return await run_slow(partial(find_model, model, quantizer=quantize, with_head=with_head), on_progress)


async def plan_model(model: str | os.PathLike[str] | LocalModel, settings: Settings) -> MemoryPlan:
    """Where `open_engine` would put it now. No weights are read."""
    return await run_slow(partial(_llama(model).plan, settings), settings.on_progress)


def _llama(model: str | os.PathLike[str] | LocalModel) -> "LlamaLoader":
    # Imported here, so that `import killcord` and scripted tests do not load the native library.
    from killcord.backend.llama.loader import LlamaLoader

    return LlamaLoader(model)


def _load(loader: Loader, settings: Settings, report: Report) -> tuple[Backend, DiskTier | None]:
    backend = loader.load(settings, report)
    try:
        if settings.cache_dir is None or not backend.info.can_export:
            return backend, None
        return backend, DiskTier(
            Path(settings.cache_dir).expanduser().absolute(), settings.cache_dir_bytes, backend.identity()
        )
    except BaseException:
        backend.close()
        raise


def _start(backend: Backend, disk: DiskTier | None, settings: Settings) -> Runtime:
    model = backend.info
    ctx = min(settings.ctx or model.trained_ctx, model.trained_ctx, model.kv_tokens)
    if settings.ctx and ctx < settings.ctx:
        logger.warning("ctx is %d, not %d: the model was trained on no more.", ctx, settings.ctx)
    scheduler = Scheduler(model, settings, disk)
    own_sampling: Any = model.sampling
    opening, closing = backend.tokenizer.wrapping()
    prompter = Prompter(backend.tokenizer, settings.chat_template or model.chat_template, model.embedding)
    learnt = prompter.learnt
    if learnt.problem:
        logger.warning("Tool calls use the generic format, not the template's: %s.", learnt.problem)
    info = EngineInfo(
        model=model.name,
        description=model.description,
        format=learnt.description,
        slots=model.slots,
        queue=settings.queue,
        ctx=ctx,
        kv_tokens=model.kv_tokens,
        default_max_tokens=settings.default_max_tokens or (_REASONING_CAP if learnt.reasons else _CAP),
        vocabulary=backend.tokenizer.size,
        dimensions=model.embedding.dimensions if model.embedding else None,
        checkpoint_bytes=scheduler.cache.budget if model.needs_checkpoints else 0,
        cache_bytes=scheduler.cache.budget if model.can_export else 0,
        sampling=Sampling(**own_sampling),
        opening_tokens=tuple(opening),
        closing_tokens=tuple(closing),
        plan=model.plan,
    )
    vocabulary = Vocabulary(backend.tokenizer, prompter.reply_markers, model.suppressed_tokens)
    preparer = Preparer(prompter, vocabulary)
    return Runtime(
        info, preparer, Worker(backend, scheduler, settings, disk), settings.observer or Observer()
    )
