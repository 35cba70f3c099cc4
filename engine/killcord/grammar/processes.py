"""The engine's ends of the fork server and of a grammar's process. Nothing here waits for either."""

import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from killcord.grammar.forkserver import answer_questions
from killcord.grammar.matchers import Alphabet
from killcord.grammar.protocol import HEADER, Allowance, OverAllowance, Pieces, Question, framed
from killcord.values.errors import EngineUnavailable

# Stands in for the package's `__init__`, whose imports take ten times as long as all that is needed.
_BOOTSTRAP = """import sys, types
sys.modules["killcord"] = package = types.ModuleType("killcord")
package.__path__, sys.path = sys.argv[1:2], sys.argv[2:]
from killcord.grammar.forkserver import main
main()"""


@dataclass(eq=False, slots=True)
class Answer:
    """One that is on its way, until it has `arrived`. Its value may be an exception."""

    process: "GrammarProcess"
    arrived: bool = False
    value: object = None


class GrammarProcess:
    """For one thread at a time. It answers in the order in which it is asked."""

    def __init__(self) -> None:
        with ExitStack() as opened:
            ends = [opened.enter_context(end) for _ in range(2) for end in socket.socketpair()]
            opened.pop_all()
        self.socket, self._lifeline = ends[::2]
        self.far_ends = ends[1::2]
        self.socket.setblocking(False)
        self.grown_bytes = 0
        self.ended = False
        self._unsent = bytearray()
        self._unread = bytearray()
        self._awaited = deque[Answer]()

    @property
    def busy(self) -> bool:
        return bool(self._awaited)

    @property
    def sending(self) -> bool:
        return bool(self._unsent)

    def ask(self, question: Question, allowance: Allowance) -> Answer:
        self._awaited.append(answer := Answer(self))
        self._unsent += framed((allowance, question))
        self.exchange()
        return answer

    def exchange(self) -> None:
        """Send and receive as much as can be at once."""
        try:
            if self._unsent:
                with suppress(BlockingIOError):
                    del self._unsent[: self.socket.send(self._unsent)]
            with suppress(BlockingIOError):
                self._take(self.socket.recv(2**16))
        except (OSError, EOFError):
            self.end()

    def end(self) -> None:
        self.ended = True
        self.socket.close()
        self._lifeline.close()
        while self._awaited:
            self._deliver(OverAllowance())

    def _take(self, data: bytes) -> None:
        if not data:
            raise EOFError
        unread = self._unread
        unread += data
        while len(unread) >= HEADER.size and len(unread) >= (
            end := HEADER.size + HEADER.unpack_from(unread)[0]
        ):
            value, self.grown_bytes = pickle.loads(unread[HEADER.size : end])
            del unread[:end]
            self._deliver(value)

    def _deliver(self, value: object) -> None:
        answer = self._awaited.popleft()
        answer.arrived, answer.value = True, value


def wait_for_any(answers: Collection[Answer], seconds: float) -> None:
    """Blocks. It may return before one has arrived."""
    if any(answer.arrived for answer in answers):
        return
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        for process in {answer.process for answer in answers}:
            events = selectors.EVENT_WRITE if process.sending else selectors.EVENT_READ
            selector.register(process.socket, events | selectors.EVENT_READ, process)
        ready = selector.select(seconds)
    for key, _ in ready:
        key.data.exchange()


async def arrival(answer: Answer) -> object:
    process = answer.process
    while not answer.arrived:
        await (trio.lowlevel.wait_writable if process.sending else trio.lowlevel.wait_readable)(
            process.socket
        )
        process.exchange()
    return answer.value


class ForkServer:
    def __init__(self, pieces: Pieces) -> None:
        self._orders, far_end = socket.socketpair()
        with far_end, tempfile.TemporaryFile() as vocabulary:
            pickle.dump(pieces, vocabulary)
            vocabulary.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, Path(__file__).parents[1], *sys.path],
                stdin=vocabulary,
                stdout=far_end.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the caller's to act on.
            )
        self._orders.setblocking(False)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def ready(self) -> None:
        await trio.lowlevel.wait_readable(self._orders)
        if not self._orders.recv(1, socket.MSG_PEEK):
            raise EngineUnavailable("the process that compiles grammars could not be started")

    def start(self) -> GrammarProcess:
        process = GrammarProcess()
        questions, lifeline = process.far_ends
        with questions, lifeline, suppress(OSError):  # The process then seems to have ended.
            socket.send_fds(self._orders, [b"!"], [questions.fileno(), lifeline.fileno()])
        return process

    def close(self) -> None:
        if self.alive:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._orders.close()


class ThreadServer:
    """For Windows, which cannot fork. A thread has no allowance, and ends only once it has answered."""

    alive = True

    def __init__(self, pieces: Pieces) -> None:
        self._alphabet = Alphabet(pieces)

    async def ready(self) -> None:
        await trio.lowlevel.checkpoint()

    def start(self) -> GrammarProcess:
        process = GrammarProcess()
        questions, lifeline = process.far_ends
        lifeline.close()
        threading.Thread(target=answer_questions, args=(questions, self._alphabet), daemon=True).start()
        return process

    def close(self) -> None:
        pass
