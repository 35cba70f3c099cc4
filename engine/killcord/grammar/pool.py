"""Compiles a request's grammar before it is accepted, and lends it a process while it runs."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import trio

from killcord.grammar.constraints import Constraint
from killcord.grammar.lark import Unenforceable
from killcord.grammar.processes import Answer, ForkServer, GrammarProcess, ThreadServer, arrival
from killcord.grammar.protocol import Allowance, Begin, Compile, OverAllowance, Question
from killcord.grammar.vocabulary import Vocabulary
from killcord.offloading import Offloader
from killcord.values.errors import EngineUnavailable, InvalidRequest

# A grammar is tried on the small allowance first, so that ordinary ones never wait behind costly ones.
_SMALL, _SMALL_AT_ONCE = Allowance(0.1, 2**24), 4
_LARGE, _LARGE_AT_ONCE = Allowance(2, 2**27), 1
_RUNNING = Allowance(2 * _LARGE.seconds, 2 * _LARGE.bytes)  # so that what compiled once does again
_VOCABULARY_SIZE = 2**19  # about the characters of its pieces
_MOST_IDLE = 8  # Each has about 7 MB of its own, however small its grammar.
_MOST_IDLE_BYTES = 2**26


class Grammar(NamedTuple):
    """Two owners never share a process."""

    owner: str
    source: Compile


class GrammarPool:
    """`take` and `put_back` are for any thread."""

    def __init__(self, vocabulary: Vocabulary, offloader: Offloader) -> None:
        self._vocabulary = vocabulary
        self._offloader = offloader
        self._server: ForkServer | ThreadServer | None = None
        self._starting = trio.Lock()
        self._lanes = {
            _SMALL: trio.CapacityLimiter(_SMALL_AT_ONCE),
            _LARGE: trio.CapacityLimiter(_LARGE_AT_ONCE),
        }
        self._lock = threading.Lock()
        self._idle: dict[GrammarProcess, Grammar] = {}  # the oldest first

    async def compile(self, constraint: Constraint, pickled: bytes, owner: str) -> list[Grammar]:
        """As exact as its tools can be held to, or else refused.

        One that cannot be refused is compiled only if a call begins. It comes with its relaxations.
        """
        server = await self._start_server()
        grammars = [Grammar(owner, Compile(pickled, relaxation)) for relaxation in constraint.relaxations]
        with self._lock:
            if known := next((grammar for grammar in grammars if grammar in self._idle.values()), None):
                return [known]
        if not constraint.can_be_refused:
            return grammars
        async with self._starting:
            await server.ready()
        for grammar in grammars:
            try:
                await self._try(grammar)
            except OverAllowance:
                cause = f"it takes over {_LARGE.seconds} s or {_LARGE.bytes >> 20} MiB to compile"
            except Unenforceable as error:
                cause = str(error)
            else:
                return [grammar]
        raise InvalidRequest(f"{constraint.place} cannot be enforced: {cause}", constraint.place)

    def take(self, grammar: Grammar) -> tuple[GrammarProcess, Answer | None]:
        """A new process comes with the answer to its compiling."""
        with self._lock:
            for process in [process for process, its in reversed(self._idle.items()) if its == grammar]:
                del self._idle[process]
                process.exchange()
                if not process.ended:
                    return process, None
        process = self._new_process()
        return process, process.ask(grammar.source, _RUNNING)

    def put_back(self, grammar: Grammar, process: GrammarProcess) -> None:
        """One that is still at work is ended."""
        with self._lock:
            if process.busy or process.ended or self._server is None:
                process.end()
                return
            idle = self._idle
            idle[process] = grammar
            while len(idle) > _MOST_IDLE or sum(one.grown_bytes for one in idle) > _MOST_IDLE_BYTES:
                del idle[oldest := next(iter(idle))]
                oldest.end()

    def close(self) -> None:
        with self._lock:
            server, self._server = self._server, None
            while self._idle:
                self._idle.popitem()[0].end()
        if server:
            server.close()

    async def _start_server(self) -> ForkServer | ThreadServer:
        """On first use, since it takes about a second for a large vocabulary."""
        async with self._starting:
            if not (self._server and self._server.alive):
                self.close()
                pieces = await self._offloader.run(_VOCABULARY_SIZE, lambda: self._vocabulary.pieces)
                with _starting_a_process():
                    self._server = (ForkServer if hasattr(os, "fork") else ThreadServer)(pieces)
            return self._server

    def _new_process(self) -> GrammarProcess:
        with self._lock, _starting_a_process():
            if self._server is None:
                raise EngineUnavailable("the process that compiles grammars has ended")
            return self._server.start()

    async def _try(self, grammar: Grammar) -> None:
        for allowance, lane in self._lanes.items():
            async with lane:
                process = self._new_process()
                try:
                    refusal = await arrival(process.ask(grammar.source, allowance))
                    if refusal is None:
                        self.put_back(grammar, process)
                        return
                except BaseException:
                    process.end()
                    raise
                process.end()
            if not isinstance(refusal, OverAllowance):
                break
        assert isinstance(refusal, Exception)
        raise refusal


@contextmanager
def _starting_a_process() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EngineUnavailable(f"no process can be started for the grammar: {error.strerror}") from None


class Lease:
    """A request's claim on a process, from its first token until none of its choices runs. For one thread."""

    def __init__(self, pool: GrammarPool, grammars: Sequence[Grammar]) -> None:
        """If one of the grammars fails to compile, the next question goes to the next."""
        self._pool = pool
        self._grammar, *self._relaxed = grammars
        self._process: GrammarProcess | None = None
        self._compiled: Answer | None = None
        self._choices: set[int] = set()

    def ask(self, choice: int, question: Question) -> Answer:
        self._drop_if_failed()
        if not self._process or (self._process.ended and isinstance(question, Begin)):
            self._process, self._compiled = self._pool.take(self._grammar)
        self._choices.add(choice)
        return self._process.ask(question, _RUNNING)

    def leave(self, choice: int) -> None:
        self._drop_if_failed()
        self._choices.discard(choice)
        if self._process and not self._choices:
            self._pool.put_back(self._grammar, self._process)
            self._process = None

    def _drop_if_failed(self) -> None:
        if self._process and self._compiled and self._compiled.value is not None:
            self._process.end()
            self._process = None
            self._grammar = self._relaxed.pop(0) if self._relaxed else self._grammar
