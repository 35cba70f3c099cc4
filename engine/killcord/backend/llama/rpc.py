"""The devices of workers on other machines, through llama.cpp's RPC backend."""

import ctypes
import os
import re
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_char_p, c_size_t, c_void_p
from typing import Any

from killcord.backend.llama import rpc_sockets
from killcord.backend.llama.build import backend_named
from killcord.backend.llama.logs import captured_errors
from killcord.backend.llama.native import call
from killcord.backend.llama.rpc_sockets import Address
from killcord.values.errors import ModelError

_ANSWER_SECONDS = 3.0
_LAST_WORDS_SECONDS = 1.0
_ENDPOINT = re.compile(r"([^\s:]+):([0-9]{1,5})")
_HELLO = struct.pack("<BQ24x", 14, 24)  # the command, and the size of its list of transports, which is empty
_LOST = b"Remote RPC server crashed"
_SAME_VERSION = "Run `killcord lend` there, of the same version as here"

# llama.cpp keeps its workers for the whole process, and does not say which of them it has lost.
_endpoints: dict[Address, str] = {}


def rpc_function(name: str, result: Any, *arguments: Any) -> Any:
    """Asked of the backend, which may be a library that nothing links to."""
    if not (backend := backend_named("RPC")):
        raise ModelError(
            "this build of llama.cpp has no RPC backend: "
            "compile llama-cpp-python again with CMAKE_ARGS=-DGGML_RPC=ON, as docs/rpc.md shows"
        )
    address = call("ggml_backend_reg_get_proc_address", c_void_p, c_void_p(backend), name.encode())
    return ctypes.CFUNCTYPE(result, *arguments)(address)


def rpc_devices(endpoints: Sequence[str]) -> list[int]:
    """The `ggml_backend_dev_t` of each device at these `HOST:PORT`s. Other engines do not see them."""
    with _connections(endpoints) as devices:
        return devices


@contextmanager
def watched_load(endpoints: Sequence[str], patience: float) -> Iterator[None]:
    """Around a load on this thread: a worker that holds it up for `patience` seconds counts as lost."""
    with _connections(endpoints), ExitStack() as watching:
        addresses = [_resolve(endpoint) for endpoint in endpoints]
        if addresses and sys.platform == "linux":
            ended, clock = threading.Event(), time.pthread_getcpuclockid(threading.get_ident())
            watcher = threading.Thread(target=_watch, args=(addresses, patience, clock, ended), daemon=True)
            watcher.start()
            watching.callback(watcher.join)
            watching.callback(ended.set)
        yield


@contextmanager
def _connections(endpoints: Sequence[str]) -> Iterator[list[int]]:
    """llama.cpp hangs up whenever it holds nothing on a worker, and does not expect to fail to get back."""
    addresses = [_resolve(endpoint) for endpoint in endpoints]
    if len(set(addresses)) < len(addresses):
        raise ModelError(f"an RPC worker is named twice in {','.join(endpoints)}")
    with ExitStack() as held:
        yield [it for pair in zip(endpoints, addresses, strict=True) for it in _connect(*pair, held)]


def _resolve(endpoint: str) -> Address:
    if not (parts := _ENDPOINT.fullmatch(endpoint.strip())) or not 0 < int(parts[2]) < 2**16:
        raise ModelError(f"{endpoint!r} is not an RPC worker's address: give HOST:PORT, by name or IPv4")
    try:
        return socket.gethostbyname(parts[1]), int(parts[2])
    except (OSError, UnicodeError, TypeError) as error:
        raise ModelError(f"cannot find the host of the RPC worker {endpoint}: {error}") from None


def _connect(endpoint: str, address: Address, held: ExitStack) -> list[int]:
    add_server = rpc_function("ggml_backend_rpc_add_server", c_void_p, c_char_p)
    if address not in rpc_sockets.connected():  # A worker that serves this process answers nobody else.
        _greet(endpoint, address)
    _endpoints[address] = endpoint.strip()
    call("ggml_set_abort_callback", None, _ABORT_CALLBACK)
    with captured_errors() as errors:
        # By number, or two spellings of a host would be two connections, of which one waits for ever.
        worker = c_void_p(add_server(f"{address[0]}:{address[1]}".encode()))
        count = call("ggml_backend_reg_dev_count", c_size_t, worker) if worker else 0
        devices = [call("ggml_backend_reg_dev_get", c_void_p, worker, c_size_t(it)) for it in range(count)]
        backend = devices and call("ggml_backend_dev_init", c_void_p, c_void_p(devices[0]), None)
    if not backend:
        cause = errors[0] if errors else "it has no devices"
        raise ModelError(f"cannot use the RPC worker {endpoint} ({cause}). {_SAME_VERSION}")
    held.callback(call, "ggml_backend_free", None, c_void_p(backend))
    rpc_sockets.keep_alive(address)
    return devices


def _greet(endpoint: str, address: Address) -> None:
    """llama.cpp would wait for the answer for ever, and hold up all other workers' users meanwhile."""
    try:
        with socket.create_connection(address, _ANSWER_SECONDS) as connection:
            connection.sendall(_HELLO)
            with connection.makefile("rb") as reply:
                size = int.from_bytes(reply.read(8), "little")
                is_worker = 0 < size < 256 and len(reply.read(size)) == size
    except TimeoutError:
        raise ModelError(
            f"the RPC worker {endpoint} did not answer in {_ANSWER_SECONDS:g} s. "
            "It may be unreachable, or busy: a worker serves one process at a time"
        ) from None
    except (ConnectionResetError, BrokenPipeError):
        is_worker = False
    except OSError as error:
        raise ModelError(
            f"cannot reach the RPC worker {endpoint}: {error.strerror}. Is `killcord lend` running there?"
        ) from None
    if not is_worker:
        raise ModelError(f"{endpoint} does not speak this version of llama.cpp's RPC. {_SAME_VERSION}")


def _watch(addresses: Sequence[Address], patience: float, clock: int, ended: threading.Event) -> None:
    """The load is held up when its thread does not run, and no data moves to or from any worker."""
    spent, ran_at = 0.0, time.monotonic()
    while not ended.wait(patience / 4):
        if spent != (spent := time.clock_gettime(clock)):
            ran_at = time.monotonic()
        elif time.monotonic() - ran_at >= patience and all(
            rpc_sockets.quiet_seconds(connection) >= patience
            for address in addresses
            for connection in rpc_sockets.sockets_to(address)
        ):
            names = " or ".join(_endpoints[address] for address in addresses)
            _exit(
                f"the RPC worker {names} has been silent for {patience:g} s in a load (see --stall-seconds)"
            )


def _on_abort(message: bytes) -> None:
    """ggml aborts the process when this returns. Its wait for the worker cannot be ended in any other way."""
    if _LOST in message:
        alive = rpc_sockets.connected()
        lost = [name for address, name in _endpoints.items() if address not in alive] or _endpoints.values()
        _exit(f"lost the RPC worker {' or '.join(lost)}: it has stopped, or the connection has broken")
    os.write(2, message + b"\n")


_ABORT_CALLBACK = ctypes.CFUNCTYPE(None, c_char_p)(_on_abort)


def _exit(cause: str) -> None:
    threading.Timer(_LAST_WORDS_SECONDS, os._exit, [1]).start()  # Standard error may be a full pipe.
    with suppress(OSError):
        os.write(2, f"killcord: {cause}\n".encode())
    os._exit(1)
