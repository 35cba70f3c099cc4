"""What the routes share."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from trio_util import AsyncValue

from killcord import Engine, EngineUnavailable, Offloader
from killcord_server.hosting import HostedModel, Models
from killcord_server.http.control import RequestControl
from killcord_server.http.exchange import lifetime
from killcord_server.http.json_limits import check_json
from killcord_server.monitor.metrics import Metrics
from killcord_server.settings import Limits

logger = logging.getLogger("killcord.request")

_Parsed = TypeVar("_Parsed")
_BYTES_A_CHARACTER = 8  # of a body, that take about as long to parse as a character does to tokenise


@dataclass(eq=False)
class Service:
    models: Models
    metrics: Metrics
    limits: Limits
    draining: bool = False
    controls: set[RequestControl] = field(
        default_factory=set
    )  # of the requests that compute, while they last
    busy: AsyncValue[bool] = field(default_factory=lambda: AsyncValue(False))  # whether there are any

    def __post_init__(self) -> None:
        self._parsing = Offloader()
        self.bytes_read = AsyncValue(0)

    async def read(self, parse: Callable[[bytes], _Parsed]) -> _Parsed:
        """The request's body. A large one is parsed on a thread, so that the streams go on."""
        body = await lifetime().body.read()
        self.bytes_read.value += len(body)

        def checked() -> _Parsed:
            check_json(body)
            return parse(body)

        return await self._parsing.run(len(body) // _BYTES_A_CHARACTER, checked)

    async def engine(self, name: str | None) -> tuple[str, Engine]:
        """A model's name and engine, which stays in use for the rest of the request."""
        model = self.models.pick(name)
        return model.name, await self.use(model)

    async def use(self, model: HostedModel) -> Engine:
        lifetime().control.model = model.name
        if self.draining:
            raise EngineUnavailable("the server is stopping")
        return await lifetime().resources.enter_async_context(model.use())

    @contextmanager
    def tracking(self, control: RequestControl) -> Iterator[None]:
        self.controls.add(control)
        self.busy.value = True
        try:
            yield
        finally:
            self.controls.remove(control)
            self.busy.value = bool(self.controls)

    def note(self, outcome: str, cause: str, more: str = "") -> None:
        """For a request that the engine never accepted, and so will not log itself."""
        control = lifetime().control
        logger.info("id=%s outcome=%s cause=%s%s", control.id, outcome, cause, more)
        self.metrics.count_request(control.model, outcome, cause)
