"""What the routes share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import trio
from quart import Response, request

from killcord import Engine, EngineUnavailable
from killcord_server.hosting import HostedModel, Models
from killcord_server.http.exchange import lifetime
from killcord_server.http.tickets import Ticket
from killcord_server.http.uploads import Uploads, check_nesting
from killcord_server.limits import Limits
from killcord_server.monitor.metrics import Metrics

logger = logging.getLogger("killcord.request")

_Parsed = TypeVar("_Parsed")
_INLINE_BYTES = 2**17


@dataclass(eq=False)
class Service:
    models: Models
    metrics: Metrics
    limits: Limits
    draining: bool = False
    tickets: set[Ticket] = field(default_factory=set)  # of the requests that compute, while they last
    request_ended: trio.Event = field(default_factory=trio.Event)

    def __post_init__(self) -> None:
        self._uploads = Uploads(self.limits)
        self._parsing = trio.CapacityLimiter(2)

    async def read(self, parse: Callable[[bytes], _Parsed]) -> _Parsed:
        """The request's body. A large one is parsed on a thread, so that the streams go on."""
        body = await self._uploads.read(request)

        def checked() -> _Parsed:
            check_nesting(body, self.limits.json_depth)
            return parse(body)

        if len(body) <= _INLINE_BYTES:
            return checked()
        return await trio.to_thread.run_sync(checked, limiter=self._parsing)

    async def engine(self, name: str | None) -> tuple[str, Engine]:
        """A model's name and engine, which stays in use for the rest of the request."""
        model = self.models.pick(name)
        return model.name, await self.use(model)

    async def use(self, model: HostedModel) -> Engine:
        lifetime().ticket.model = model.name
        if self.draining:
            raise EngineUnavailable("the server is stopping")
        return await lifetime().resources.enter_async_context(model.use())

    def close(self, ticket: Ticket) -> None:
        self.tickets.remove(ticket)
        self.request_ended.set()

    def note(self, outcome: str, cause: str, more: str = "") -> None:
        """For a request that the engine never accepted, and so will not log itself."""
        ticket = lifetime().ticket
        logger.info("id=%s outcome=%s cause=%s%s", ticket.id, outcome, cause, more)
        self.metrics.count_request(ticket.model, outcome, cause)


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, content_type="application/json")
