"""All that a request needs before it is accepted, and what is answered without a slot."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import TypeVar

import trio
from trio_util import AsyncValue

from killcord.grammar.pool import Grammar, GrammarPool, Lease
from killcord.grammar.vocabulary import Vocabulary
from killcord.offloading import INLINE_SIZE, Offloader
from killcord.prompting.markers import unescape
from killcord.prompting.prompts import Prepared, Prompter
from killcord.values.checks import not_text
from killcord.values.errors import EngineUnavailable, InvalidRequest
from killcord.values.requests import ChatRequest, Request
from killcord.values.settings import MAX_TOKENS

_Result = TypeVar("_Result")

_PER_REQUEST = 100
_SLICE = 2**14  # of tokens
_MOST_DETOKENIZED = 2**25


class Preparer:
    def __init__(self, prompter: Prompter, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._prompter = prompter
        self._offloader = Offloader()
        self._grammars = GrammarPool(vocabulary, self._offloader)
        self._calls = AsyncValue(frozenset[trio.CancelScope]())
        self._closed = False

    async def prepare(
        self, requests: Sequence[Request], ctx: int, owner: str
    ) -> list[tuple[Prepared, Lease | None]]:
        pickles: dict[bytes, bytes] = {}  # the requests of a group often share one constraint
        prediction = cache(partial(self._prompter.prediction, ctx=ctx))  # and one prediction

        def one(index: int, request: Request) -> tuple[Prepared, bytes]:
            prepared = self._prompter.prepare_input(request, index, ctx, datetime.now())
            if request.prediction:
                prepared = replace(prepared, prediction=prediction(request.prediction))
            pickled = pickle.dumps(prepared.constraint) if prepared.constraint else b""
            return prepared, pickles.setdefault(pickled, pickled)

        each = await self._run(
            sum(map(_effort, requests)), lambda: [one(*pair) for pair in enumerate(requests)]
        )
        grammars: dict[bytes, list[Grammar]] = {}
        for prepared, pickled in each:
            if prepared.constraint and pickled not in grammars:
                with self._while_open():
                    grammars[pickled] = await self._grammars.compile(prepared.constraint, pickled, owner)
        return [
            (prepared, Lease(self._grammars, grammars[pickled]) if pickled else None)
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
        for call in self._calls.value:
            call.cancel()
        await self._calls.wait_value(frozenset())
        self._grammars.close()

    async def _run(self, size: int, work: Callable[[], _Result]) -> _Result:
        with self._while_open():
            return await self._offloader.run(size, work)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        with trio.CancelScope() as call:
            if not self._closed:
                self._calls.value |= {call}
                try:
                    yield
                    return
                finally:
                    self._calls.value -= {call}
        raise EngineUnavailable("the engine is closed")


def _effort(request: Request) -> int:
    """In characters of plain text. The size of a schema says little of what a template does with it."""
    has_schemas = request.output or (isinstance(request, ChatRequest) and request.tools)
    beside = len(request.logit_bias) + len(request.prediction or "")
    return request.size + beside + (INLINE_SIZE + 1 if has_schemas else _PER_REQUEST)
