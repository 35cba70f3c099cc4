"""The process from which each grammar's own is forked, so that they start at once and share the vocabulary.

Its standard input has the pickled `Pieces`, and its standard output is a socket to the engine. It sends a
byte when it is ready. Each byte that it gets comes with two sockets: one on which a new process is to answer
questions, and a lifeline whose closing ends that process. All end with the engine, even one that is killed.
"""

import gc
import os
import pickle
import selectors
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

from killcord.grammar.lark import Unenforceable
from killcord.grammar.matchers import Alphabet, Matchers
from killcord.grammar.protocol import HEADER, Allowance, OverAllowance, framed
from killcord.values.errors import InvalidRequest

_NICENESS = 10  # so that a costly grammar takes little from the streams


def main() -> None:
    with suppress(OSError):  # A sandbox may forbid it.
        os.nice(_NICENESS)
    alphabet = Alphabet(pickle.load(sys.stdin.buffer))
    gc.freeze()  # or each process would copy the pages that its collections visit
    with socket.socket(fileno=sys.stdout.fileno()) as engine, selectors.PollSelector() as waiting:
        try:
            engine.send(b"!")
            waiting.register(engine, selectors.EVENT_READ)
            while all(_attend(key, engine, waiting, alphabet) for key, _ in waiting.select()):
                pass
        finally:
            os.killpg(0, signal.SIGKILL)


def _attend(
    key: selectors.SelectorKey, engine: socket.socket, waiting: selectors.BaseSelector, alphabet: Alphabet
) -> bool:
    """False once the engine has gone."""
    if key.data:
        os.kill(key.data, signal.SIGKILL)
        os.waitpid(key.data, 0)
        os.close(waiting.unregister(key.fd).fd)
        return True
    order, sockets, *_ = socket.recv_fds(engine, 1, 2)
    with suppress(OSError, ValueError):  # Without a process or a descriptor, only that grammar fails.
        questions, lifeline = sockets
        if not (child := os.fork()):
            _live(questions, alphabet)
        waiting.register(lifeline, selectors.EVENT_READ, child)
        sockets.remove(lifeline)
    for unwanted in sockets:
        os.close(unwanted)
    return bool(order)


def _live(questions: int, alphabet: Alphabet) -> NoReturn:
    try:
        os.close(sys.stdout.fileno())  # so that the engine can tell when the fork server has gone
        answer_questions(socket.socket(fileno=questions), alphabet, _Limits())
    finally:
        os._exit(0)


class _Limits:
    """Has the system end this process, wherever it is, once it passes an allowance."""

    def __init__(self) -> None:
        import resource  # which Windows lacks

        self._resource = resource
        self._born = psutil.Process().memory_info()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)

    def begin(self, allowance: Allowance) -> None:
        signal.setitimer(signal.ITIMER_PROF, allowance.seconds)
        if psutil.LINUX:
            resource, soft = self._resource, self._born.vms + allowance.bytes
            hard = resource.getrlimit(resource.RLIMIT_AS)[1]
            resource.setrlimit(resource.RLIMIT_AS, (soft if hard < 0 else min(soft, hard), hard))

    def end(self) -> int:
        """Gives the bytes by which the process has grown."""
        signal.setitimer(signal.ITIMER_PROF, 0)
        peak = self._resource.getrusage(self._resource.RUSAGE_SELF).ru_maxrss
        return max(0, peak * (1 if psutil.MACOS else 1024) - self._born.rss)


def answer_questions(connection: socket.socket, alphabet: Alphabet, limits: _Limits | None = None) -> None:
    matchers = Matchers(alphabet)
    with suppress(OSError), connection, connection.makefile("rb") as questions:
        while header := questions.read(HEADER.size):
            allowance, question = pickle.loads(questions.read(HEADER.unpack(header)[0]))
            if limits:
                limits.begin(allowance)
            answer: object
            try:
                answer = matchers.answer(question)
            except (InvalidRequest, Unenforceable) as refusal:
                answer = refusal
            except MemoryError:
                answer = OverAllowance()
            except Exception as error:
                answer = Unenforceable(repr(error))
            connection.sendall(framed((answer, limits.end() if limits else 0)))
