"""The readers that `Engine` hands out, and the scope that they live in."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import numpy as np
import trio

from killcord.runtime.generation import Generation
from killcord.values.embeddings import Embeddings
from killcord.values.events import Event, Result

_Item = TypeVar("_Item")
_AnyReader = TypeVar("_AnyReader")


class _Handle:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def cancel(self, cause: str = "cancelled") -> None:
        """Stop the work from outside the block. Its reader gets `ReplyCancelled`; `cause` is for the log."""
        self._generation.cancel(cause)


class EmbeddingGroup(_Handle):
    async def collect(self) -> Embeddings:
        runs = await self._generation.finished_runs()
        vectors = np.array([run.strands[0].vector for run in runs], np.float32, ndmin=2)[: len(runs)]
        return Embeddings(vectors, sum(run.prompt_tokens for run in runs))


class _Reader(_Handle, Generic[_Item]):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._received = deque[_Item]()

    async def receive(self) -> list[_Item]:
        """Wait for events and return all that have arrived, or an empty list at the end.

        Cancelling the wait loses nothing, so it can be given a timeout.
        """
        self._generation.check_open()
        if not self._received:
            return self._items(await self._generation.receive())
        await trio.lowlevel.checkpoint()
        items = list(self._received)
        self._received.clear()
        return items

    async def wait(self) -> None:
        """Wait, without reading, until no more events will come. Reading then tells how it ended."""
        await self._generation.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Item:
        self._generation.check_open()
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
        return self._generation.runs[0].id

    async def collect(self) -> Result:
        """The whole reply, with any events that were already read."""
        return (await self._generation.finished_runs())[0].result()

    def _items(self, events: list[tuple[int, Event]]) -> list[Event]:
        return [event for _, event in events]


class Group(_Reader[tuple[int, Event]]):
    """Several requests' answers: iterate over `(index of the request, event)`, or collect them all."""

    @property
    def ids(self) -> list[str]:
        return [run.id for run in self._generation.runs]

    @property
    def prompt_tokens(self) -> int:
        return sum(run.prompt_tokens for run in self._generation.runs)

    async def collect(self) -> list[Result]:
        """The whole replies, in the order of the requests."""
        return [run.result() for run in await self._generation.finished_runs()]

    def _items(self, events: list[tuple[int, Event]]) -> list[tuple[int, Event]]:
        return events


class Scope(Generic[_AnyReader]):
    """A class, not a generator, so that Ctrl-C cannot land between starting work and owning it."""

    def __init__(self, generation: Generation, reader: Callable[[Generation], _AnyReader]) -> None:
        self._generation = generation
        self._reader = reader
        self._entered = False

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> _AnyReader:
        if self._entered:
            raise RuntimeError("a request's scope can be entered only once")
        self._entered = True
        await self._generation.open()
        return self._reader(self._generation)

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        await self._generation.close()
