"""A process that kills the server when signals have not ended it, since its Python code may be unable to run.

The interpreter writes each signal's number to a descriptor from C, with no need of the GIL. That descriptor
leads here. This file is also the program that reads it, and so imports only the standard library.
"""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLOSING_SECONDS = 5.0  # after the drain, to tell open requests why they end and to unload


def start(drain_seconds: float) -> int:
    """Watches until this process has ended. The result turns readable on the first signal."""
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(drain_seconds)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    ours.setblocking(False)
    signal.set_wakeup_fd(ours.fileno(), warn_on_full_buffer=False)
    return ours.detach()


def _watch(server: int, drain_seconds: float) -> None:
    for number in STOP_SIGNALS:  # systemd sends them to every process of a service
        signal.signal(number, signal.SIG_IGN)
    first = _next_stop_signal(None)
    os.write(0, bytes([first]))
    with suppress(TimeoutError):
        _next_stop_signal(_CLOSING_SECONDS + (drain_seconds if first == signal.SIGTERM else 0))
    if os.getppid() == server:
        os.kill(server, signal.SIGKILL)


def _next_stop_signal(seconds: float | None) -> int:
    """Ends this process if the server has gone."""
    while select.select([0], [], [], seconds)[0]:
        if not (number := os.read(0, 1)):
            sys.exit()
        if number[0] in STOP_SIGNALS:
            return number[0]
    raise TimeoutError


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
