"""Lends this machine's devices to another. llama.cpp's RPC server cannot be stopped, so it gets a process."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import NoReturn

import trio

from killcord.offloading import to_the_end
from killcord.values.errors import InvalidSettings, KillcordError

_SCRIPT = Path(__file__).with_name("llama") / "lender_child.py"


@dataclass(frozen=True, slots=True)
class Loan:
    """`address` is the `HOST:PORT` to borrow from, and `devices` describes each device."""

    address: str
    devices: tuple[str, ...]


async def lend_devices(
    port: int,
    *,
    host: str = "127.0.0.1",
    devices: Sequence[str] = (),
    threads: int | None = None,
    task_status: trio.TaskStatus[Loan] = trio.TASK_STATUS_IGNORED,
) -> NoReturn:
    """Lend the named devices, or else the GPUs, or else the CPU, until cancelled.

    Whoever can connect can run code on this machine. `nursery.start` gives the `Loan`.
    """
    if not host.strip():  # which the system would take for every address
        raise InvalidSettings("host is empty")
    if not 0 <= port < 2**16:
        raise InvalidSettings(f"port must be from 0 to 65535, not {port}")
    if threads is not None and not 1 <= threads <= 512:  # ggml's most
        raise InvalidSettings(f"threads must be from 1 to 512, not {threads}")
    command = [sys.executable, "-P", str(_SCRIPT), host, str(port), str(threads or 0), *devices]
    # A session of its own, since Ctrl-C is the caller's to act on.
    worker = await trio.lowlevel.open_process(command, stdin=PIPE, stdout=PIPE, start_new_session=True)
    assert worker.stdin and worker.stdout
    async with worker.stdin, worker.stdout:
        try:
            match json.loads(await _first_line(worker.stdout) or "{}"):
                case {"error": message}:
                    raise KillcordError(message)
                case {"address": address, "devices": descriptions}:
                    task_status.started(Loan(address, tuple(descriptions)))
            status = await worker.wait()
        finally:
            worker.kill()
            await to_the_end(worker.wait)
    how = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
    raise KillcordError(f"the RPC worker {how}")


async def _first_line(stream: trio.abc.ReceiveStream) -> bytes:
    line = b""
    while not line.endswith(b"\n") and (more := await stream.receive_some()):
        line += more
    return line
