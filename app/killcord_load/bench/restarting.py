"""Stops and starts a server with the user's command, and sees that it did."""

import subprocess
from contextlib import suppress
from http import HTTPStatus

import trio

from killcord_load.bench.measuring import CheckFailed
from killcord_load.client.client import Client
from killcord_load.client.errors import HttpError, RequestFailed
from killcord_load.client.values import ChatMessage, Query

_POLL_SECONDS = 0.02  # far less than a server takes to start
_GREETING = Query([ChatMessage("user", "Good evening.")], max_tokens=1)


async def restart_server(client: Client, command: str) -> None:
    """Returns once the server replies again. The command may end as soon as the old one has stopped."""
    async with trio.open_nursery() as nursery:

        async def watch() -> None:
            while await _is_up(client):  # noqa: ASYNC110 (another process sets no event)
                await trio.sleep(_POLL_SECONDS)

        nursery.start_soon(watch)
        # A server that it leaves running would write into the results, and hold their pipe open.
        nowhere = subprocess.DEVNULL
        ended = await trio.run_process(command, shell=True, check=False, stdout=nowhere, stderr=nowhere)
        seen_down = not nursery.child_tasks or not await _is_up(client)
        nursery.cancel_scope.cancel()
    if ended.returncode:
        raise CheckFailed(f"the --restart command ended with status {ended.returncode}")
    if not seen_down:
        raise CheckFailed("the server did not stop while the --restart command ran")
    while True:
        with suppress(RequestFailed):  # Some listen before their model is loaded.
            await client.ask(_GREETING, streamed=False)
            return
        await trio.sleep(_POLL_SECONDS)


async def _is_up(client: Client) -> bool:
    try:
        await client.fetch("/v1/models")
    except RequestFailed as error:
        return isinstance(error, HttpError) and error.status < HTTPStatus.INTERNAL_SERVER_ERROR
    return True
