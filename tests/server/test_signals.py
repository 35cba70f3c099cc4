"""Signals end the process even where its Python code cannot run."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="reads which signals are pending")

TROUBLED = [sys.executable, str(Path(__file__).parents[1] / "support" / "troubled_server.py")]
TERM, INT, KILL = signal.SIGTERM, signal.SIGINT, signal.SIGKILL


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def line_with(start, process):
    return next(line for line in process.stdout if line.startswith(start))


@contextmanager
def troubled(trouble, when, drain_seconds):
    """Gives the process once it is held, or once it serves if that comes at its exit."""
    command = [*TROUBLED, trouble, when, "--port", "0", "--drain-seconds", str(drain_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, ExitStack() as stack:
        stack.callback(process.kill)
        if when in ("status", "exit"):
            port = int(line_with("Serving on", process).split()[2].rpartition(":")[2])
        if when == "status":
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"GET /status HTTP/1.1\r\nHost: localhost\r\n\r\n")
        if when != "exit":
            line_with("Held", process)
        yield process


def deliver(number, process):
    """The system merges a signal with one of its kind that is still pending."""
    process.send_signal(number)
    wait_until(lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text())


def test_sigterm_ends_a_server_that_is_stuck():
    """Two at once, since each takes the watchdog's whole wait."""
    with (
        troubled("gil", "status", drain_seconds=0) as serving,
        troubled("thread", "exit", drain_seconds=0) as exiting,
    ):
        serving.send_signal(TERM)
        exiting.send_signal(TERM)
        assert (serving.wait(30), exiting.wait(30)) == (-KILL, -KILL)


@pytest.mark.parametrize("when", ["fetch", "load"])
def test_sigterm_during_start_up_waits_for_nothing(when):
    with troubled("gil", when, drain_seconds=600) as process:
        process.send_signal(TERM)
        assert process.wait(30) == -TERM


@pytest.mark.parametrize(
    ("trouble", "when", "first", "second"),
    [
        ("gil", "status", TERM, TERM),
        ("gil", "status", TERM, INT),
        ("gil", "status", INT, TERM),
        ("gil", "load", INT, INT),
        ("thread", "status", TERM, INT),
    ],
)
def test_a_second_signal_ends_a_server_that_is_stuck(trouble, when, first, second):
    with troubled(trouble, when, drain_seconds=600) as process:
        deliver(first, process)
        process.send_signal(second)
        assert process.wait(30) == -KILL


@pytest.mark.parametrize("number", [TERM, KILL])
def test_no_process_outlives_the_server_and_a_signal_to_all_of_them_counts_once(number):
    with troubled("burst", "exit", drain_seconds=600) as process:
        children = psutil.Process(process.pid).children()
        for member in (*(children if number == TERM else ()), process):
            member.send_signal(number)
        assert process.wait(30) == (0 if number == TERM else -KILL)

    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, children)))
