"""A stand-in for a GPU: `killcord lend` on loopback, whose CPU llama.cpp takes for one."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from killcord.backend.llama.build import backend_named

LEND = [sys.executable, "-m", "killcord_server", "lend"]


def skip_without_rpc():
    if not backend_named("RPC"):
        pytest.skip("this build of llama.cpp has no RPC backend")


@contextmanager
def lender():
    """Gives the command's process and its address. It serves one process at a time."""
    skip_without_rpc()
    command = [*LEND, "--port", "0", "--device", "CPU", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("Lending on"))
            yield process, line.split()[2].removesuffix(":")
        finally:
            if process.poll() is None:
                process.terminate()
                assert process.wait(10) == 0
