"""A loaded model that serves many requests at once."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Concatenate, ParamSpec

from killcord.runtime.replies import EmbeddingGroup, Group, Reply, RequestBlock
from killcord.runtime.runtime import Runtime
from killcord.runtime.scope import RequestScope
from killcord.values.errors import InvalidRequest
from killcord.values.events import Embeddings
from killcord.values.requests import ChatRequest, CompletionRequest, Inputs, Request, embedding_requests
from killcord.values.status import EngineInfo, Span, Status

_Arguments = ParamSpec("_Arguments")


def _shorthand(
    make_request: Callable[_Arguments, Request], doc: str
) -> Callable[Concatenate["Engine", _Arguments], AbstractAsyncContextManager[Reply]]:
    """A method with the arguments of a request class, so that the options are declared once."""

    def method(
        engine: "Engine", /, *args: _Arguments.args, **options: _Arguments.kwargs
    ) -> AbstractAsyncContextManager[Reply]:
        return engine.generate(make_request(*args, **options))

    method.__doc__ = doc
    return method


class Engine:
    """Made by `open_engine`. However a request's `async with` block is left, its work stops."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    chat = _shorthand(ChatRequest, "`generate(ChatRequest(messages, **options))`.")
    complete = _shorthand(CompletionRequest, "`generate(CompletionRequest(prompt, **options))`.")

    def generate(
        self, request: Request, *, id: str | None = None, owner: str = ""
    ) -> AbstractAsyncContextManager[Reply]:
        """Entering queues the request, or raises why it is refused. Leaving frees its slot.

        `id` names it in the log and the status. Nothing cached is shared between two `owner`s.
        """
        return RequestBlock(RequestScope(self._runtime, _checked([request]), id, owner), Reply)

    def group(
        self, requests: Iterable[Request], *, id: str | None = None, owner: str = ""
    ) -> AbstractAsyncContextManager[Group]:
        """Run any number of requests as one. The first error, or leaving the block, cancels the rest."""
        return RequestBlock(RequestScope(self._runtime, _checked(list(requests)), id, owner), Group)

    async def embed(self, inputs: Inputs) -> Embeddings:
        """A vector for each text or list of token ids. Cancelling the call stops the work."""
        async with self.embedding(inputs) as group:
            return await group.collect()

    def embedding(
        self, inputs: Inputs, *, id: str | None = None
    ) -> AbstractAsyncContextManager[EmbeddingGroup]:
        """The same as a scope, which tells a refusal on entry from a later failure."""
        return RequestBlock(RequestScope(self._runtime, embedding_requests(inputs), id, ""), EmbeddingGroup)

    async def count_tokens(self, request: Request) -> int:
        """The length of the request's prompt, even if it is too long to serve. Takes no slot."""
        return await self._runtime.preparer.count(*_checked([request]))

    async def render(self, request: ChatRequest) -> str:
        """The prompt as the chat template writes it. In this text, typed markers look like real ones."""
        return await self._runtime.preparer.render(request)

    async def tokenize(self, text: str, *, add_bos: bool = False, markers: bool = True) -> list[int]:
        """`add_bos` adds all that the model expects around a text. Without `markers`, they stay text."""
        return await self._runtime.preparer.as_list(
            await self.token_array(text, add_bos=add_bos, markers=markers)
        )

    async def token_array(self, text: str, *, add_bos: bool = False, markers: bool = True) -> Sequence[int]:
        """As `tokenize`, in half the memory and none that the garbage collector has to visit."""
        return await self._runtime.preparer.tokenize(text, add_bos, markers)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._runtime.preparer.detokenize(tokens)

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        """What each token stands for, markers too. A piece need not be whole characters."""
        return await self._runtime.preparer.pieces(tokens)

    @property
    def info(self) -> EngineInfo:
        return self._runtime.info

    def status(self) -> Status:
        """What runs and waits at this moment. Answers even while the backend hangs."""
        return self._runtime.worker.status(self._runtime.outcomes, self._runtime.problem())

    def timeline(self) -> list[Span]:
        """The choices that have a slot now, and the last few hundred that had one."""
        return self._runtime.worker.timeline()

    @property
    def unloaded(self) -> bool:
        """Whether its thread has ended and the model's memory is released. A hung step delays that."""
        return not self._runtime.worker.alive

    async def aclose(self) -> None:
        """Fail the open requests and unload the model, ahead of the end of `open_engine`'s block."""
        await self._runtime.close()


def _checked(requests: list[Request]) -> list[Request]:
    for request in requests:
        if not isinstance(request, ChatRequest | CompletionRequest):
            raise InvalidRequest(
                f"expected a ChatRequest or a CompletionRequest, not {type(request).__name__}"
            )
    return requests
