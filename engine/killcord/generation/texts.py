"""Rendering and tokenising, off the event loop when the text is long."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

import trio

from killcord.chat.markers import unescape
from killcord.chat.prepared import Prepared
from killcord.chat.prompts import Prompter
from killcord.checks import not_text
from killcord.errors import EngineUnavailable, InvalidRequest
from killcord.requests import ChatRequest, Request
from killcord.settings import MAX_TOKENS

_Result = TypeVar("_Result")

_INLINE_CHARACTERS = 2000  # about a millisecond of work, which is not worth a thread
_PER_REQUEST = 100
_THREADS = 4


class Texts:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._limiter = trio.CapacityLimiter(_THREADS)
        self._closed = False

    async def prepare(self, requests: Sequence[Request], ctx: int = MAX_TOKENS) -> list[Prepared]:
        now = datetime.now()
        return await self._run(
            sum(request.size + len(request.logit_bias) + _PER_REQUEST for request in requests),
            lambda poll: [self._prompter.prepare(request, ctx, now, poll) for request in requests],
        )

    async def render(self, request: ChatRequest) -> str:
        return await self._run(
            request.size, lambda _: unescape(self._prompter.render(request, datetime.now()))
        )

    async def tokenize(self, text: str, add_bos: bool, markers: bool) -> list[int]:
        if complaint := not_text(text):
            raise InvalidRequest(f"the text {complaint}")
        encoding = self._prompter.encoding

        def work(poll: Callable[[], None]) -> list[int]:
            source = text if markers else encoding.markers.escape(text)
            return encoding.encode(source, lambda _: poll(), add_bos=add_bos).ids

        return await self._run(len(text), work)

    async def pieces(self, ids: Sequence[int]) -> list[bytes]:
        return await self._run(len(ids), lambda _: self._prompter.encoding.pieces(ids))

    async def close(self) -> None:
        """Returns once no thread is reading the vocabulary, which is freed with the model."""
        self._closed = True
        borrowers = [object() for _ in range(_THREADS)]
        async with trio.open_nursery() as nursery:
            for borrower in borrowers:
                nursery.start_soon(self._limiter.acquire_on_behalf_of, borrower)
        for borrower in borrowers:
            self._limiter.release_on_behalf_of(borrower)

    async def _run(self, size: int, work: Callable[[Callable[[], None]], _Result]) -> _Result:
        def poll() -> None:
            trio.from_thread.check_cancelled()
            self._check_open()

        def in_thread() -> _Result:
            poll()
            return work(poll)

        if size > _INLINE_CHARACTERS:
            return await trio.to_thread.run_sync(in_thread, limiter=self._limiter)
        await trio.lowlevel.checkpoint()
        self._check_open()
        return work(lambda: None)

    def _check_open(self) -> None:
        if self._closed:
            raise EngineUnavailable("the engine is closed")
