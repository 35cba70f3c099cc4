"""Tells when a server has finished with what it was sent. Some decode on for minutes after a hang-up."""

import math

import trio

from killcord_load.client import server_info
from killcord_load.client.client import Client
from killcord_load.client.errors import RequestFailed, Unreachable
from killcord_load.client.values import ChatMessage, Query

_CANARY = Query([ChatMessage("user", "Count from one to twenty.")], max_tokens=8, temperature=0)
_IDLE_SAMPLES = 3
_SLOWDOWN_ALLOWED = 1.5
_JITTER_SECONDS = 0.05
_QUIET_LOOKS = 2  # in a row: one could fall between a request's end and the start of the next in the queue


class QuietWatch:
    """Reads the server's own load figure. Where it has none, times a small request against its idle time."""

    def __init__(self, client: Client, poll_seconds: float) -> None:
        self._client = client
        self._poll_seconds = poll_seconds
        self._idle_seconds = math.inf

    async def learn_idle(self) -> None:
        if await server_info.live_requests(self._client) is None:
            times = sorted([await self._canary_seconds() for _ in range(_IDLE_SAMPLES)])
            self._idle_seconds = times[_IDLE_SAMPLES // 2]

    async def wait(self) -> None:
        quiet_looks = 0
        while True:
            quiet_looks = quiet_looks + 1 if await self._looks_quiet() else 0
            if quiet_looks == _QUIET_LOOKS:
                return
            await trio.sleep(self._poll_seconds)

    async def _looks_quiet(self) -> bool:
        if (live := await server_info.live_requests(self._client)) is not None:
            return live == 0
        try:
            return await self._canary_seconds() <= self._idle_seconds * _SLOWDOWN_ALLOWED + _JITTER_SECONDS
        except RequestFailed as error:
            return isinstance(error, Unreachable)  # a server that has died takes no time from the others

    async def _canary_seconds(self) -> float:
        start = trio.current_time()
        await self._client.ask(_CANARY, streamed=False)
        return trio.current_time() - start
