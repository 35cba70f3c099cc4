"""Rendering and tokenising, off the event loop when the text is long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

import numpy as np
import trio
from llguidance import LLMatcher

from killcord.backend.protocol import Embedding
from killcord.chat.layout import Prompt
from killcord.chat.markers import unescape
from killcord.chat.prepared import Prepared
from killcord.chat.prompts import Prompter
from killcord.checks import not_text
from killcord.embeddings import EmbeddingRequest
from killcord.errors import EngineUnavailable, InvalidRequest, PromptTooLong
from killcord.generation.grammars import Grammars
from killcord.requests import ChatRequest, Request
from killcord.settings import MAX_TOKENS

_Result = TypeVar("_Result")

_INLINE_CHARACTERS = 2000  # about a millisecond of work, which is not worth a thread
_PER_REQUEST = 100
_THREADS = 4


@dataclass(frozen=True, slots=True)
class Ready:
    prepared: Prepared
    matcher: LLMatcher | None = None
    unique: object = field(default_factory=object)  # a namespace that no other request has


class Texts:
    def __init__(self, prompter: Prompter, grammars: Grammars, embedding: Embedding | None) -> None:
        self._prompter = prompter
        self._grammars = grammars
        self._embedding = embedding
        self._limiter = trio.CapacityLimiter(_THREADS)
        self._closed = False

    async def ready(self, requests: Sequence[Request], ctx: int) -> list[Ready]:
        def one(index: int, request: Request, poll: Callable[[], None]) -> Ready:
            poll()
            if isinstance(request, EmbeddingRequest):
                return Ready(Prepared(self._embedding_input(request, f"input[{index}]", ctx, poll)))
            if self._embedding:
                raise InvalidRequest("this is an embedding model, and cannot generate text", "model")
            prepared = self._prompter.prepare(request, ctx, datetime.now(), poll)
            return Ready(prepared, self._grammars.compiled(prepared.grammar) if prepared.grammar else None)

        return await self._run(
            sum(map(_effort, requests)), lambda poll: [one(*each, poll) for each in enumerate(requests)]
        )

    async def count(self, request: Request) -> int:
        prepared = await self._run(
            _effort(request), lambda poll: self._prompter.prepare(request, MAX_TOKENS, datetime.now(), poll)
        )
        return len(prepared.prompt.tokens)

    async def render(self, request: ChatRequest) -> str:
        return await self._run(
            _effort(request), lambda _: unescape(self._prompter.render(request, datetime.now()))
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
        self._grammars.clear()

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

    def _embedding_input(
        self, request: EmbeddingRequest, place: str, ctx: int, poll: Callable[[], None]
    ) -> Prompt:
        if self._embedding is None:
            raise InvalidRequest(
                "this model generates text, and has no pooling to make embeddings with", "model"
            )
        if not request.prompt:
            raise InvalidRequest(f"{place} is empty", place)

        def too_long(count: str) -> PromptTooLong:
            return PromptTooLong(f"{place} has {count} tokens, but the model reads at most {ctx}", place)

        def check(count: int) -> None:
            poll()
            if count > ctx:
                raise too_long(f"more than {count}")

        encoding = self._prompter.encoding
        if isinstance(request.prompt, str):
            ids = encoding.encode(encoding.markers.escape(request.prompt), check, add_bos=False).ids
            ids = [*self._embedding.before, *ids, *self._embedding.after]
        else:
            ids = encoding.checked(request.prompt, place)
        if len(ids) > ctx:
            raise too_long(str(len(ids)))
        return Prompt.raw(np.array(ids, np.int32))

    def _check_open(self) -> None:
        if self._closed:
            raise EngineUnavailable("the engine is closed")


def _effort(request: Request) -> int:
    """In characters of plain text. However short its source, a grammar can be slow to compile."""
    constrained = request.output or (isinstance(request, ChatRequest) and request.tools)
    return request.size + len(request.logit_bias) + (_INLINE_CHARACTERS + 1 if constrained else _PER_REQUEST)
