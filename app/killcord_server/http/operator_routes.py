"""The paths that tell of the server, and steer it."""

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from quart import Response
from werkzeug.exceptions import Forbidden, NotFound

from killcord import EngineUnavailable
from killcord_server.dialects import endpoints, openai
from killcord_server.dialects.base import read_body
from killcord_server.hosting import HostedModel
from killcord_server.http.access import Access
from killcord_server.http.exchange import lifetime
from killcord_server.http.service import Service
from killcord_server.http.streaming import json_response
from killcord_server.monitor import report


class _ModelChoice(msgspec.Struct):
    model: str | None = None


class OperatorRoutes:
    def __init__(self, service: Service, access: Access) -> None:
        self._access = access
        self._service = service
        self._models = service.models
        self._page = report.load_page()

    async def health(self) -> Response:
        if problem := self._problem():
            raise EngineUnavailable(problem)
        return json_response({"status": "ok"})

    async def status(self) -> Response:
        return json_response(report.status(self._models, self._problem()))

    async def timeline(self) -> Response:
        return json_response(report.timeline(self._models))

    async def metrics(self) -> Response:
        return Response(self._service.metrics.exposition(self._models), content_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        return Response(self._page.html, headers=self._page.headers, content_type="text/html; charset=utf-8")

    async def models(self) -> Response:
        return json_response(endpoints.models_body([_card(model) for model in self._models.all]))

    async def model(self, name: str) -> Response:
        return json_response(_card(self._models.pick(name)))

    async def load(self) -> Response:
        with lifetime().control.stoppable(lifetime().nursery):
            model = await self._named()
            await self._service.use(model)
        return json_response({"model": model.name, "state": "loaded"})

    async def unload(self) -> Response:
        if not self._access.is_operator(lifetime().control.owner):
            raise Forbidden(
                "unloading ends other keys' requests, so it needs a key that the server was given "
                "with --operator-key or --operator-key-file"
            )
        model = await self._named()
        await model.unload()
        return json_response({"model": model.name, "state": "unloaded"})

    async def cancel(self, name: str) -> Response:
        owner = lifetime().control.owner
        named = [control for control in self._service.controls if control.answers_to(name)]
        # Clients choose ids, so an operator's own request may share one with others'.
        controls = [control for control in named if control.owner == owner]
        if not controls and self._access.is_operator(owner):
            controls = named
        if not controls:
            raise NotFound("you have no open request with this id")
        for control in controls:
            control.stop("by_id")
        return json_response({"id": name, "cancelled": True})

    async def _named(self) -> HostedModel:
        body = await self._service.read(lambda data: read_body(data or b"{}", _ModelChoice, {}))
        return self._models.named(body.model)

    def _problem(self) -> str | None:
        return "the server is stopping" if self._service.draining else self._models.problem()


def _card(model: HostedModel) -> dict[str, object]:
    return openai.model_card(model.name, model.created, model.engine.info.ctx if model.engine else None)
