"""Servers and proxies as processes of their own."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

SCRIPTED = [sys.executable, str(Path(__file__).with_name("scripted_server.py"))]
REAL = [sys.executable, "-m", "killcord_server", "serve"]
HAPROXY = shutil.which("haproxy", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")
HAPROXY_CONFIGURATION = Path(__file__).parents[2] / "docs" / "haproxy.cfg"

needs_haproxy = pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")


@contextmanager
def server_process(*command):
    """Gives the process and its URL."""
    command = [*map(str, command), "--port", "0", "--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line for line in process.stdout if line.startswith("Serving on")).split()[2]
        finally:
            process.kill()


@contextmanager
def haproxy(first_url, second_url):
    """The configuration that we ship, before two replicas. Gives its port."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        addresses = {
            "PROXY_ADDRESS": f"fd@{listener.fileno()}",
            "REPLICA_ONE": first_url.removeprefix("http://"),
            "REPLICA_TWO": second_url.removeprefix("http://"),
        }
        command = [HAPROXY, "-db", "-q", "-n", "1000", "-f", HAPROXY_CONFIGURATION]
        with subprocess.Popen(command, env=addresses, pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


def grammar_processes(engine_process=None):
    """Those that the fork servers of this process, or of another, have started."""
    children = psutil.Process(engine_process).children()
    servers = [child for child in children if child.is_running() and "forkserver" in "".join(child.cmdline())]
    return [process for server in servers for process in server.children()]
