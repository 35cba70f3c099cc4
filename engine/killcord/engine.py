"""A loaded model that serves many requests at once."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Concatenate, ParamSpec

from killcord.errors import InvalidRequest
from killcord.generation.generation import Generation
from killcord.generation.runtime import Runtime
from killcord.replies import Group, Reply, Scope
from killcord.requests import ChatRequest, CompletionRequest, Request
from killcord.status import EngineInfo, Status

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

    def generate(self, request: Request) -> AbstractAsyncContextManager[Reply]:
        """Entering queues the request, or raises why it is refused. Leaving frees its slot."""
        return Scope(self._generation([request]), Reply)

    def group(self, requests: Iterable[Request]) -> AbstractAsyncContextManager[Group]:
        """Run any number of requests as one. The first error, or leaving the block, cancels the rest."""
        return Scope(self._generation(list(requests)), Group)

    @property
    def info(self) -> EngineInfo:
        return self._runtime.info

    def status(self) -> Status:
        """What runs and waits at this moment. Answers even while the backend hangs."""
        return self._runtime.status()

    async def aclose(self) -> None:
        """Fail the open requests and unload the model, ahead of the end of `open_engine`'s block."""
        await self._runtime.close()

    def _generation(self, requests: list[Request]) -> Generation:
        for request in requests:
            if not isinstance(request, ChatRequest | CompletionRequest):
                kind = type(request).__name__
                raise InvalidRequest(f"expected a ChatRequest or a CompletionRequest, not {kind}")
        return Generation(self._runtime, requests)
