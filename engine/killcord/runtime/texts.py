"""All that a request needs before it is accepted, and what is answered without a slot."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import TypeVar

import numpy as np
import trio

from killcord.backend.protocol import Embedding
from killcord.grammar.pool import Grammar, GrammarPool, Lease
from killcord.grammar.vocabulary import Vocabulary
from killcord.offloading import INLINE_SIZE, Offloader
from killcord.prompting.markers import unescape
from killcord.prompting.prepared import Prepared
from killcord.prompting.prompts import Prompter
from killcord.values.checks import not_text
from killcord.values.embeddings import EmbeddingRequest
from killcord.values.errors import EngineUnavailable, InvalidRequest, PromptTooLong
from killcord.values.requests import ChatRequest, Request
from killcord.values.sequence import Prompt
from killcord.values.settings import MAX_TOKENS

_Result = TypeVar("_Result")

_PER_REQUEST = 100
_SLICE = 2**14  # of tokens
_MOST_DETOKENIZED = 2**25


@dataclass(frozen=True, slots=True)
class Ready:
    prepared: Prepared
    lease: Lease | None = None
    unique: object = field(default_factory=object)  # a namespace that no other request has


class Texts:
    def __init__(self, prompter: Prompter, vocabulary: Vocabulary, embedding: Embedding | None) -> None:
        self.vocabulary = vocabulary
        self._prompter = prompter
        self._embedding = embedding
        self._offloader = Offloader()
        self._grammars = GrammarPool(vocabulary, self._offloader)
        self._calls: set[trio.CancelScope] = set()
        self._call_ended = trio.lowlevel.ParkingLot()
        self._closed = False

    async def ready(self, requests: Sequence[Request], ctx: int, owner: str) -> list[Ready]:
        pickles: dict[bytes, bytes] = {}  # the requests of a group often share one constraint

        def one(index: int, request: Request) -> tuple[Prepared, bytes]:
            if isinstance(request, EmbeddingRequest):
                return Prepared(self._embedding_input(request, f"input[{index}]", ctx)), b""
            if self._embedding:
                raise InvalidRequest("this is an embedding model, and cannot generate text", "model")
            prepared = self._prompter.prepare(request, ctx, datetime.now())
            pickled = pickle.dumps(prepared.constraint) if prepared.constraint else b""
            return prepared, pickles.setdefault(pickled, pickled)

        each = await self._run(
            sum(map(_effort, requests)), lambda: [one(*pair) for pair in enumerate(requests)]
        )
        grammars: dict[bytes, Grammar] = {}
        for prepared, pickled in each:
            if prepared.constraint and pickled not in grammars:
                with self._while_open():
                    grammars[pickled] = await self._grammars.compile(prepared.constraint, pickled, owner)
        return [
            Ready(prepared, Lease(self._grammars, grammars[pickled]) if pickled else None)
            for prepared, pickled in each
        ]

    async def count(self, request: Request) -> int:
        work = partial(self._prompter.prepare, request, MAX_TOKENS, datetime.now())
        return await self._run(_effort(request), lambda: len(work().prompt.tokens))

    async def render(self, request: ChatRequest) -> str:
        return await self._run(
            _effort(request), lambda: unescape(self._prompter.render(request, datetime.now()))
        )

    async def as_list(self, ids: Sequence[int]) -> list[int]:
        return await self._run(len(ids), lambda: self._prompter.encoding.checked(ids, "tokens"))

    async def tokenize(self, text: str, add_bos: bool, markers: bool) -> Sequence[int]:
        if complaint := not_text(text):
            raise InvalidRequest(f"the text {complaint}")
        encoding = self._prompter.encoding
        return await self._run(len(text), partial(encoding.ids, text, markers=markers, add_special=add_bos))

    async def pieces(self, ids: Sequence[int]) -> list[bytes]:
        return await self._run(len(ids), lambda: self._prompter.encoding.pieces(ids))

    async def detokenize(self, ids: Sequence[int]) -> str:
        def work() -> str:
            data = bytearray()
            for start in range(0, len(ids), _SLICE):
                data += b"".join(self._prompter.encoding.pieces(ids[start : start + _SLICE]))
                if len(data) > _MOST_DETOKENIZED:
                    raise InvalidRequest(f"tokens stand for over {_MOST_DETOKENIZED} bytes of text", "tokens")
            return data.decode(errors="replace")

        return await self._run(len(ids), work)

    async def close(self) -> None:
        """Returns once no thread is reading the vocabulary, which is freed with the model."""
        self._closed = True
        for call in self._calls:
            call.cancel()
        while self._calls:
            await self._call_ended.park()
        self._grammars.close()

    async def _run(self, size: int, work: Callable[[], _Result]) -> _Result:
        with self._while_open():
            return await self._offloader.run(size, work)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        with trio.CancelScope() as call:
            if not self._closed:
                self._calls.add(call)
                try:
                    yield
                    return
                finally:
                    self._calls.remove(call)
                    self._call_ended.unpark_all()
        raise EngineUnavailable("the engine is closed")

    def _embedding_input(self, request: EmbeddingRequest, place: str, ctx: int) -> Prompt:
        if self._embedding is None:
            raise InvalidRequest(
                "this model generates text, and has no pooling to make embeddings with", "model"
            )
        if not request.prompt:
            raise InvalidRequest(f"{place} is empty", place)

        def too_long(count: str) -> PromptTooLong:
            return PromptTooLong(f"{place} has {count} tokens, but the model reads at most {ctx}", place)

        def check(count: int) -> None:
            if count > ctx:
                raise too_long(f"more than {count}")

        encoding = self._prompter.encoding
        if isinstance(request.prompt, str):
            layout = encoding.encode(encoding.markers.escape(request.prompt), check, add_bos=False)
            ids = [*self._embedding.before, *layout.ids, *self._embedding.after]
        else:
            ids = encoding.checked(request.prompt, place)
        if len(ids) > ctx:
            raise too_long(str(len(ids)))
        return Prompt.raw(np.array(ids, np.int32))


def _effort(request: Request) -> int:
    """In characters of plain text. The size of a schema says little of what a template does with it."""
    has_schemas = request.output or (isinstance(request, ChatRequest) and request.tools)
    return request.size + len(request.logit_bias) + (INLINE_SIZE + 1 if has_schemas else _PER_REQUEST)
