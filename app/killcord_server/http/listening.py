"""Listening sockets whose connections notice a peer that has vanished."""

import math
import socket

import trio

from killcord_server.limits import Limits


async def listen(host: str, port: int, limits: Limits) -> list[trio.SocketListener]:
    """Accepted connections inherit these options. Each system has those of them that it has."""
    probe_every = min(max(1, math.floor(limits.send_seconds / 6)), 3600)
    options = {
        "TCP_KEEPIDLE": probe_every,
        "TCP_KEEPALIVE": probe_every,  # macOS's name for the one above
        "TCP_KEEPINTVL": probe_every,
        "TCP_KEEPCNT": 5,
        "TCP_USER_TIMEOUT": math.ceil(1000 * limits.send_seconds),
    }
    listeners = await trio.open_tcp_listeners(port, host=host)  # with the system's largest backlog
    for listener in listeners:
        listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                listener.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listeners


def url_of(listener: trio.SocketListener, *, secure: bool = False) -> str:
    host, port = listener.socket.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
