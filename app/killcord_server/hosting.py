"""The models that a server offers: loaded on first use, and unloaded for certain."""

import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal

import trio

from killcord import Engine, EngineUnavailable, KillcordError

logger = logging.getLogger("killcord.models")

State = Literal["unloaded", "loading", "loaded", "unloading", "failed"]


class UnknownModel(KillcordError):
    pass


@dataclass(eq=False, slots=True)
class _Stay:
    """One time in memory, from the start of loading until all is released."""

    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    ready: trio.Event = field(default_factory=trio.Event)
    gone: trio.Event = field(default_factory=trio.Event)
    engine: Engine | None = None
    error: Exception | None = None
    closed_at: float | None = None


class HostedModel:
    def __init__(
        self,
        name: str,
        open_engine: Callable[[], AbstractAsyncContextManager[Engine]],
        nursery: trio.Nursery,
        idle_seconds: float,
        unload_seconds: float,
    ) -> None:
        self.name = name
        self.created = int(time.time())
        self._open_engine = open_engine
        self._nursery = nursery
        self._idle_seconds = idle_seconds
        self._unload_seconds = unload_seconds
        self._stay: _Stay | None = None
        self._load_failed = False
        self._users: set[object] = set()
        self._past_totals = Counter[str]()

    @property
    def state(self) -> State:
        if self._stay is None:
            return "failed" if self._load_failed else "unloaded"
        if self._stay.scope.cancel_called:
            return "unloading"
        return "loaded" if self._stay.engine else "loading"

    @property
    def engine(self) -> Engine | None:
        """Also while it is being unloaded, since its requests may still hold slots."""
        return self._stay.engine if self._stay else None

    def problem(self) -> str | None:
        """Being unloaded is no problem. Failing to be is, since it can then neither serve nor load again."""
        stay = self._stay
        if stay is None or stay.engine is None:
            return None
        if stay.closed_at is not None:
            return str(self._remains()) if time.monotonic() > stay.closed_at + self._unload_seconds else None
        return stay.engine.status().problem

    def totals(self) -> Counter[str]:
        """Since the server started, over all its stays."""
        totals = self._past_totals.copy()
        totals.update(asdict(self.engine.status().totals) if self.engine else {})
        return totals

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Engine]:
        """Loads it if need be. It does not count as idle inside the block."""
        self._users.add(user := object())
        try:
            self._watch_idleness()
            yield await self._loaded()
        finally:
            self._users.remove(user)
            if not self._users:
                self._unload_if_spent()
            self._watch_idleness()

    async def unload(self) -> None:
        """Returns only once nothing of it is left. Otherwise raises, and says what is."""
        if (stay := self._stay) is None:
            return
        with trio.move_on_after(self._unload_seconds):
            await stay.ready.wait()
            stay.scope.cancel()
            await stay.gone.wait()
            return
        raise self._remains()

    async def _loaded(self) -> Engine:
        self._unload_if_spent()
        if self.state == "unloading":
            await self.unload()
        if self._stay is None:
            self._stay = _Stay()
            # Not in the caller's task: with a load that outlasts its clients' patience, it would never end.
            self._nursery.start_soon(self._keep, self._stay)
        stay = self._stay
        await stay.ready.wait()
        if stay.engine is None:
            raise stay.error or EngineUnavailable("the server is stopping")
        return stay.engine

    async def _keep(self, stay: _Stay) -> None:
        try:
            with stay.scope:
                async with self._open_engine() as stay.engine:
                    stay.ready.set()
                    self._watch_idleness()
                    try:
                        await trio.sleep_forever()
                    finally:
                        stay.closed_at = time.monotonic()
        except Exception as error:
            stay.error = error
        finally:
            stay.ready.set()
        while stay.engine and not stay.engine.unloaded:  # noqa: ASYNC110 (a hung thread cannot be awaited)
            await trio.sleep(0.05)
        self._past_totals = self.totals()
        self._load_failed = stay.engine is None
        self._stay = None
        stay.gone.set()
        if stay.engine:
            logger.info("%s is unloaded.", self.name)

    def _unload_if_spent(self) -> None:
        """A stalled engine has requests in a step, and may come back. One that failed them all will not."""
        if (stay := self._stay) and stay.engine:
            status = stay.engine.status()
            if status.problem and not status.running:
                stay.scope.cancel()

    def _watch_idleness(self) -> None:
        if self._stay and self._stay.engine:
            self._stay.scope.relative_deadline = math.inf if self._users else self._idle_seconds

    def _remains(self) -> EngineUnavailable:
        if self.engine is None:
            return EngineUnavailable(f"{self.name} is not unloaded: it is still being loaded")
        return EngineUnavailable(
            f"{self.name} is not unloaded: its thread is still running, with {self.engine.status().running} "
            "requests in a step, and its weights and KV pool are still in memory"
        )


class Models:
    def __init__(self, hosted: Sequence[HostedModel]) -> None:
        self.all = hosted
        self._by_name = {model.name: model for model in hosted}
        if len(self._by_name) < len(hosted):
            raise KillcordError("two models have the same name: give one another with NAME=MODEL")

    def pick(self, name: str | None) -> HostedModel:
        """A lone model answers to any name, since clients often have one built in."""
        return self.all[0] if len(self.all) == 1 else self.named(name)

    def named(self, name: str | None) -> HostedModel:
        if not name and len(self.all) == 1:
            return self.all[0]
        if name not in self._by_name:
            asked = f"there is no model {name[:200]!r}" if name else "name a model"
            raise UnknownModel(f"{asked}; this server has {', '.join(self._by_name)}")
        return self._by_name[name]

    def engines(self) -> list[Engine]:
        return [model.engine for model in self.all if model.engine]

    def problem(self) -> str | None:
        return next((problem for model in self.all if (problem := model.problem())), None)
