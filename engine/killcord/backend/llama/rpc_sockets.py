"""The sockets of llama.cpp's RPC backend, which neither shows them nor gives them any time limit."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

import psutil

Address = tuple[str, int]

# A machine that has vanished is given up after a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_QUIET_MILLISECONDS = struct.Struct("=44xI4xI")  # of Linux's tcp_info: since data was sent, and received


def connected() -> set[Address]:
    """The peers of this process."""
    connections = psutil.Process().net_connections("tcp4")
    return {(it.raddr[0], it.raddr[1]) for it in connections if it.raddr and it.status == "ESTABLISHED"}


def listening_port() -> int | None:
    connections = psutil.Process().net_connections("tcp4")
    return next((it.laddr[1] for it in connections if it.laddr and it.status == "LISTEN"), None)


def sockets_to(peer: Address | None) -> Iterator[socket.socket]:
    """A copy of each, open until the next is asked for. Without a peer, those that listen."""
    for connection in psutil.Process().net_connections("tcp4"):
        if connection.raddr == (peer or ()):
            # It may have closed since, and Windows tells no descriptors.
            with suppress(OSError), socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                copy.setblocking(True)  # which a default timeout would have changed, for llama.cpp too
                yield copy


def keep_alive(peer: Address | None) -> None:
    """A listener passes this on to the connections that it accepts."""
    for connection in sockets_to(peer):
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def quiet_seconds(connection: socket.socket) -> float:
    """Since data went either way. Only for Linux."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUIET_MILLISECONDS.size)
    return float(min(_QUIET_MILLISECONDS.unpack(info)) / 1000)
