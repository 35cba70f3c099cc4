"""The readers that `Engine` hands out, and the `async with` block that they live in."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import numpy as np
import trio

from killcord.runtime.scope import RequestScope
from killcord.values.events import Embeddings, Event, Result

_Item = TypeVar("_Item")
_AnyReader = TypeVar("_AnyReader")


class _Handle:
    def __init__(self, scope: RequestScope) -> None:
        self._scope = scope

    def cancel(self, cause: str = "cancelled") -> None:
        """Stop the work from outside the block. Its reader gets `ReplyCancelled`; `cause` is for the log."""
        self._scope.cancel(cause)


class EmbeddingGroup(_Handle):
    async def collect(self) -> Embeddings:
        states = await self._scope.finished()
        vectors = np.array([state.vector for state in states], np.float32, ndmin=2)[: len(states)]
        return Embeddings(vectors, sum(state.prompt_tokens for state in states))


class _Reader(_Handle, Generic[_Item]):
    def __init__(self, scope: RequestScope) -> None:
        super().__init__(scope)
        self._received = deque[_Item]()

    async def receive(self) -> list[_Item]:
        """Wait for events and return all that have arrived, or an empty list at the end.

        Cancelling the wait loses nothing, so it can be given a timeout.
        """
        self._scope.check_open()
        if not self._received:
            return self._items(await self._scope.receive())
        await trio.lowlevel.checkpoint()
        items = list(self._received)
        self._received.clear()
        return items

    async def wait(self) -> None:
        """Wait, without reading, until no more events will come. Reading then tells how it ended."""
        await self._scope.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Item:
        self._scope.check_open()
        if self._received:
            await trio.lowlevel.checkpoint()
        if not self._received:
            self._received.extend(await self.receive())
        if not self._received:
            raise StopAsyncIteration
        return self._received.popleft()

    def _items(self, events: list[tuple[int, Event]]) -> list[_Item]:
        raise NotImplementedError


class Reply(_Reader[Event]):
    """One request's answer: iterate over its events, or collect the whole."""

    @property
    def id(self) -> str:
        return self._scope.states[0].id

    async def collect(self) -> Result:
        """The whole reply, with any events that were already read."""
        return (await self._scope.finished())[0].result()

    def _items(self, events: list[tuple[int, Event]]) -> list[Event]:
        return [event for _, event in events]


class Group(_Reader[tuple[int, Event]]):
    """Several requests' answers: iterate over `(index of the request, event)`, or collect them all."""

    @property
    def ids(self) -> list[str]:
        return [state.id for state in self._scope.states]

    @property
    def prompt_tokens(self) -> int:
        return sum(state.prompt_tokens for state in self._scope.states)

    async def collect(self) -> list[Result]:
        """The whole replies, in the order of the requests."""
        return [state.result() for state in await self._scope.finished()]

    def _items(self, events: list[tuple[int, Event]]) -> list[tuple[int, Event]]:
        return events


class RequestBlock(Generic[_AnyReader]):
    """A class, not a generator, so that Ctrl-C cannot land between starting work and owning it."""

    def __init__(self, scope: RequestScope, reader: Callable[[RequestScope], _AnyReader]) -> None:
        self._scope = scope
        self._reader = reader
        self._entered = False

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> _AnyReader:
        if self._entered:
            raise RuntimeError("a request's scope can be entered only once")
        self._entered = True
        await self._scope.open()
        return self._reader(self._scope)

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        await self._scope.close()
