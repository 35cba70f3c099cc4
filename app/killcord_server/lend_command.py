"""`killcord lend`: this machine's devices, for a `killcord serve --rpc` on another."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import trio
import typer

from killcord import Loan, lend_devices
from killcord_server.watchdog import STOP_SIGNALS

_WARNING = "For trusted networks only: whoever can connect can run code on this machine."


# No environment variables: a KILLCORD_HOST meant for a server with keys must not expose a worker.
def lend(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; 0 takes a free one.")] = 50052,
    device: Annotated[
        str, typer.Option(help="Devices, with commas between them.", show_default="the GPUs, or else the CPU")
    ] = "",
    threads: Annotated[int | None, typer.Option(help="CPU threads.", show_default="one a core")] = None,
) -> None:
    """Lend this machine's devices to `killcord serve --rpc`. For trusted networks only."""
    devices = device.replace(",", " ").split()
    trio.run(_until_signalled, partial(lend_devices, port, host=host, devices=devices, threads=threads))


async def _until_signalled(lending: Callable[..., Awaitable[object]]) -> None:
    async with trio.open_nursery() as nursery:
        loan = await nursery.start(lending)
        assert isinstance(loan, Loan)
        with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
            print(f"{_WARNING}\nLending on {loan.address}: {', '.join(loan.devices)}", flush=True)
            await anext(signals)
        nursery.cancel_scope.cancel()
