"""Whatever becomes of its output, the server serves and stops."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from support.engines import HI
from support.serving import CHAT

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs /dev/full and other processes' sockets")

TROUBLED = [sys.executable, str(Path(__file__).parents[1] / "support" / "troubled_server.py")]


@contextmanager
def server(trouble, when, **streams):
    """Finds the port without the banner, which may go nowhere."""
    with subprocess.Popen([*TROUBLED, trouble, when, "--port", "0"], **streams) as process:
        try:
            while not (sockets := psutil.Process(process.pid).net_connections("tcp")):
                assert process.poll() is None
                time.sleep(0.05)
            with httpx.Client(base_url=f"http://127.0.0.1:{sockets[0].laddr.port}", timeout=30) as http:
                assert http.get("/health").status_code == 200
                yield process, http
        finally:
            process.kill()


def dropped(http):
    return float(re.search(r"^killcord_dropped_log_lines_total (.+)", http.get("/metrics").text, re.M)[1])


@contextmanager
def useless_output(kind):
    with ExitStack() as stack:
        reading, writing = os.pipe()
        reader = stack.enter_context(os.fdopen(reading, "rb"))
        writer = stack.enter_context(os.fdopen(writing, "wb", buffering=0))
        os.set_blocking(writing, False)
        while writer.write(b"." * 4096):
            pass
        os.set_blocking(writing, kind != "full non-blocking pipe")
        if kind == "closed pipe":
            reader.close()
        yield stack.enter_context(Path("/dev/full").open("wb")) if kind == "full disk" else writer


@pytest.mark.parametrize("kind", ["full pipe", "full non-blocking pipe", "closed pipe", "full disk"])
def test_it_starts_serves_and_stops_with_output_that_takes_nothing(kind):
    with (
        useless_output(kind) as output,
        server("flood", "status", stdout=output, stderr=output) as (process, http),
    ):
        assert http.get("/status").status_code == 200
        assert http.post(CHAT, json={"messages": HI}).json()["choices"][0]["message"]["content"] == "ok"
        assert dropped(http) > 10_000
        process.terminate()
        assert process.wait(30) == 0


def test_an_error_at_the_start_ends_it_though_nobody_takes_the_message():
    with useless_output("full pipe") as output, socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*TROUBLED, "burst", "exit", "--port", str(taken.getsockname()[1])]
        assert subprocess.run(command, stdout=output, stderr=output, timeout=30).returncode == 1


def test_once_the_pipe_drains_a_line_says_how_many_are_missing():
    with server("flood", "status", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as (process, http):
        http.get("/status")
        counted = dropped(http)
        process.terminate()
        log = process.communicate(timeout=30)[1].decode()
    assert re.findall(r"WARNING killcord (\d+) lines were dropped", log) == [f"{counted:.0f}"]
    assert log.count("." * 200 + "\n") + counted == 30_000


def test_a_reader_that_keeps_up_loses_nothing_of_a_burst_at_the_exit():
    with server("burst", "exit", stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as (process, _):
        process.terminate()
        log = process.communicate(timeout=30)[0].decode()
    assert (process.returncode, log.count("." * 200 + "\n"), "dropped" in log) == (0, 5000, False)
    assert log.index("Fetching") < log.index("Serving on")
