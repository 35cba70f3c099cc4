"""What the server says of itself before, during and after a storm."""

from collections.abc import Mapping

import trio

from killcord_load.client import server_info
from killcord_load.client.client import Client
from killcord_load.storm.plan import StormPlan
from killcord_load.storm.timeline import Timeline

HELD = ("running", "waiting", "tasks", "threads", "descriptors")

_LOOK_SECONDS = 5
_POLL_SECONDS = 0.2
_CLOSE_POLL_SECONDS = 0.05


class ServerWatch:
    """`busy_until` is when the server last had more requests than the patient clients account for."""

    def __init__(self, plan: StormPlan, client: Client) -> None:
        self.before: dict[str, int] = {}
        self.after: dict[str, int] = {}
        self.busy_until = 0.0
        self.calm = trio.Event()
        self._plan = plan
        self._client = client
        self._idle_load: int | None = None

    @property
    def has_load(self) -> bool:
        return self._idle_load is not None

    async def look_before(self) -> None:
        if self._plan.read_status:
            self._idle_load = await self._load()
            # Time for the last connection to close, which would otherwise hide a leak of one.
            await trio.sleep(_CLOSE_POLL_SECONDS)
            self.before = await self._figures()

    async def follow(self, timeline: Timeline) -> None:
        """The server's own figure can deny a recovery, but never proves one: it may be wrong."""
        while self._idle_load is not None:
            recovering = timeline.phase_at(trio.current_time()) == "recovery"
            if (load := await self._load()) is not None:
                timeline.add_load(load)
            if recovering and not self.calm.is_set():
                if load is not None and load <= self._idle_load + self._plan.patients:
                    self.calm.set()
                else:
                    self.busy_until = trio.current_time()
            await trio.sleep(_CLOSE_POLL_SECONDS if recovering else _POLL_SECONDS)

    async def look_after(self) -> None:
        """Gives the server some time to let go of what it holds."""
        deadline = trio.current_time() + self._plan.settle_seconds
        while self.before:
            self.after = await self._figures()
            if (self.after and not leaks(self.before, self.after)) or trio.current_time() >= deadline:
                return
            await trio.sleep(_POLL_SECONDS)

    async def _load(self) -> int | None:
        with trio.move_on_after(_LOOK_SECONDS):
            return await server_info.live_requests(self._client)
        return None

    async def _figures(self) -> dict[str, int]:
        with trio.move_on_after(_LOOK_SECONDS):
            return await server_info.figures(self._client)
        return {}


def leaks(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    growth = {name: after[name] - before[name] for name in HELD if name in before and name in after}
    return {name: count for name, count in growth.items() if count > 0}
