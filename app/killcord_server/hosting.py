"""The models that a server offers: loaded on first use, and unloaded for certain."""

import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict
from typing import Literal

import trio
from trio_util import AsyncValue

from killcord import Engine, EngineUnavailable, KillcordError
from killcord_server.settings import Limits

logger = logging.getLogger("killcord.models")

State = Literal["unloaded", "loading", "loaded", "unloading", "failed"]


class UnknownModel(KillcordError):
    pass


class HostedModel:
    def __init__(
        self,
        name: str,
        open_engine: Callable[[], AbstractAsyncContextManager[Engine]],
        nursery: trio.Nursery,
        limits: Limits,
    ) -> None:
        self.name = name
        self.created = int(time.time())
        self.engine: Engine | None = None  # also while it is being unloaded, since requests may hold slots
        self._open_engine = open_engine
        self._nursery = nursery
        self._limits = limits
        self._state: AsyncValue[State] = AsyncValue("unloaded")
        self._loaded = trio.CancelScope()  # cancelling it unloads the model
        self._error: Exception = EngineUnavailable("the server is stopping")  # of the last load that failed
        self._closed_at = math.inf
        self._users: set[object] = set()
        self._past_totals = Counter[str]()

    @property
    def state(self) -> State:
        return "unloading" if self.engine and self._loaded.cancel_called else self._state.value

    def problem(self) -> str | None:
        """Being unloaded is no problem. Failing to be is, since it can then neither serve nor load again."""
        if self.engine and self._closed_at == math.inf:
            return self.engine.status().problem
        is_overdue = self.engine and time.monotonic() > self._closed_at + self._limits.unload_seconds
        return str(self._remains()) if is_overdue else None

    def totals(self) -> Counter[str]:
        """Since the server started, however often it was loaded."""
        totals = self._past_totals.copy()
        totals.update(asdict(self.engine.status().totals) if self.engine else {})
        return totals

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Engine]:
        """Loads it if need be. It does not count as idle inside the block."""
        self._users.add(user := object())
        try:
            self._watch_idleness()
            yield await self._load()
        finally:
            self._users.remove(user)
            if not self._users:
                self._unload_if_spent()
            self._watch_idleness()

    async def unload(self) -> None:
        """Returns only once nothing of it is left. Otherwise raises, and says what is."""
        with trio.move_on_after(self._limits.unload_seconds):
            if self.state == "loading":
                await self._state.wait_value(lambda state: state != "loading")
            if self.engine:
                self._loaded.cancel()
                await self._state.wait_value(lambda state: state != "loaded")
            return
        raise self._remains()

    async def _load(self) -> Engine:
        self._unload_if_spent()
        if self.state == "unloading":
            await self.unload()
        if self.state in ("unloaded", "failed"):
            self._state.value = "loading"
            # Not in the caller's task: with a load that outlasts its clients' patience, it would never end.
            self._nursery.start_soon(self._keep)
        await self._state.wait_value(lambda state: state != "loading")
        if self.engine is None:
            raise self._error
        return self.engine

    async def _keep(self) -> None:
        self._closed_at = math.inf
        try:
            with trio.CancelScope() as self._loaded:
                async with self._open_engine() as self.engine:
                    self._state.value = "loaded"
                    self._watch_idleness()
                    try:
                        await trio.sleep_forever()
                    finally:
                        self._closed_at = time.monotonic()
        except Exception as error:
            self._error = error
        while self.engine and not self.engine.unloaded:  # noqa: ASYNC110 (a hung thread cannot be awaited)
            await trio.sleep(0.05)
        self._past_totals = self.totals()
        self._state.value = "unloaded" if self.engine else "failed"
        if self.engine:
            logger.info("%s is unloaded.", self.name)
        self.engine = None

    def _unload_if_spent(self) -> None:
        """A stalled engine has requests in a step, and may come back. One that failed them all will not."""
        if self.engine and (status := self.engine.status()).problem and not status.running:
            self._loaded.cancel()

    def _watch_idleness(self) -> None:
        if self.engine:
            idle_seconds = None if self._users else self._limits.idle_unload_seconds
            self._loaded.relative_deadline = idle_seconds or math.inf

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
