"""From what the command line asked for to a running server, and back down on a signal."""

import gc
import ipaddress
import os
import re
import signal
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from killcord import KillcordError, LocalModel, Settings, fetch_model, open_engine
from killcord_server import console, process, server, watchdog
from killcord_server.http.access import Access
from killcord_server.http.listening import listen, url_of
from killcord_server.http.service import Service
from killcord_server.limits import Limits

_ALIAS = re.compile(r"([\w.:-]+)=(.+)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Plan:
    models: Sequence[str]
    settings: dict[str, Any]
    idle_seconds: float
    host: str
    port: int
    access: Access
    open_to_all: bool
    tls: ssl.SSLContext | None
    limits: Limits
    dropped_lines: Callable[[], int]


async def run(plan: Plan) -> None:
    async with trio.open_nursery() as nursery:
        if os.name == "posix":
            # The watchdog takes the descriptor by which a signal wakes trio, so it does the waking.
            nursery.start_soon(trio.lowlevel.wait_readable, watchdog.start(plan.limits.drain_seconds))
        await _start_and_serve(plan)
        nursery.cancel_scope.cancel()


async def _start_and_serve(plan: Plan) -> None:
    Settings(**plan.settings)  # All that can be refused cheaply comes before a download.
    process.prepare(plan.limits.connections)
    listeners = await _listen(plan)
    with console.ProgressDisplay() as progress:

        def opener(local: LocalModel) -> server.Opener:
            return lambda observer: open_engine(
                local, observer=observer, on_progress=progress.show, **plan.settings
            )

        # All are fetched now, since a request must never cause a download.
        named = [await _fetch(model, progress) for model in plan.models]
        openers = [(name, opener(local)) for name, local in named]
        async with server.open_service(
            openers, plan.limits, plan.idle_seconds, plan.dropped_lines
        ) as service:
            async with service.models.all[0].use() as engine:
                progress.close()
                others = [name for name, _ in named[1:]]
                urls = [url_of(listener, secure=plan.tls is not None) for listener in listeners]
                announce = partial(console.announce, named[0][0], engine.info, others, urls)
            del engine
            gc.freeze()  # so that collections need not pause the streams to visit what start-up made
            await server.serve(
                service, listeners, partial(_until_signalled, service, announce), plan.access, plan.tls
            )


async def _fetch(model: str, progress: console.ProgressDisplay) -> tuple[str, LocalModel]:
    alias = None if await trio.Path(model).exists() else _ALIAS.fullmatch(model)
    local = await fetch_model(alias[2] if alias else model, progress.show)
    return alias[1] if alias else local.name, local


async def _listen(plan: Plan) -> list[trio.SocketListener]:
    try:
        listeners = await listen(plan.host, plan.port, plan.limits)
    except (OSError, UnicodeError) as error:
        raise KillcordError(f"cannot listen on {plan.host} port {plan.port}: {error}") from None
    addresses = (ipaddress.ip_address(listener.socket.getsockname()[0]) for listener in listeners)
    if not (plan.access.all_keys or plan.open_to_all or all(address.is_loopback for address in addresses)):
        raise KillcordError(
            f"{plan.host} is reachable from other machines: give --api-key, or --no-api-key to let anyone in"
        )
    return listeners


async def _until_signalled(service: Service, announce: partial[None]) -> None:
    for number in watchdog.STOP_SIGNALS:  # The receiver puts these back, for a second signal to find.
        signal.signal(number, signal.SIG_DFL)
    with trio.open_signal_receiver(*watchdog.STOP_SIGNALS) as signals:
        announce()
        async with trio.open_nursery() as meanwhile:
            meanwhile.start_soon(process.tidy_when_quiet, service)
            received = await anext(signals)
            meanwhile.cancel_scope.cancel()
    if received == signal.SIGTERM:
        await server.drain(service)
