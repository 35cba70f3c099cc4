"""The process behind `backend.lending`: `lender_child.py HOST PORT THREADS [DEVICE...]`.

It prints one line of JSON, a loan or `{"error"}`, and serves until its input ends.
"""

import json
import os
import socket
import sys
import threading
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_void_p

from killcord.backend.llama import machine, rpc_sockets
from killcord.backend.llama.build import LocalDevice, fastest_devices, local_devices
from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.rpc import rpc_function
from killcord.values.errors import KillcordError

_POLL_SECONDS = 0.01


def _chosen(names: Sequence[str]) -> list[LocalDevice]:
    devices = {device.name.lower(): device for device in local_devices()}
    if unknown := [name for name in names if name.lower() not in devices]:
        offered = ", ".join(device.name for device in devices.values())
        raise KillcordError(f"there is no device {unknown[0]!r}; this machine and build have {offered}")
    return [devices[name] for name in dict.fromkeys(map(str.lower, names))] or fastest_devices()


def _free_address(host: str, port: int) -> str:
    """llama.cpp takes only numbers, and would not say why it cannot listen."""
    try:
        with socket.create_server((socket.gethostbyname(host), port)) as trial:
            return str(trial.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise KillcordError(f"cannot listen on {host} port {port}: {error}") from None


def _start(host: str, port: int, threads: int, names: Sequence[str]) -> dict[str, object]:
    start_server = rpc_function(
        "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    devices, host = _chosen(names), _free_address(host, port)
    handles = (c_void_p * len(devices))(*(device.handle for device in devices))
    descriptions = [device.describe() for device in devices]

    def serve() -> None:
        with captured_errors() as errors:
            start_server(f"{host}:{port}".encode(), None, threads or machine.cores(), len(devices), handles)
        print(errors[-1] if errors else "llama.cpp's RPC server has ended", file=sys.stderr, flush=True)
        os._exit(1)

    server = threading.Thread(target=serve, daemon=True)
    server.start()
    while not (bound := rpc_sockets.listening_port()):
        server.join(_POLL_SECONDS)
    rpc_sockets.keep_alive(None)  # or a borrower whose machine vanishes would keep the devices for ever
    return {"address": f"{host}:{bound}", "devices": descriptions}


def _serve(host: str, port: str, threads: str, *names: str) -> None:
    try:
        answer = _start(host, int(port), int(threads), names)
    except KillcordError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
