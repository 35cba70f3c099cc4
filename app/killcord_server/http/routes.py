"""Which path does what, and what holds for all of them."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from quart import Response, request
from quart.wrappers.base import BaseRequestWebsocket
from quart_trio import QuartTrio
from werkzeug.exceptions import MethodNotAllowed
from werkzeug.routing import MapAdapter

from killcord import ReplyCancelled
from killcord_server.dialects import endpoints
from killcord_server.http.access import Access
from killcord_server.http.exchange import Exchange, lifetime
from killcord_server.http.failures import reported
from killcord_server.http.model_routes import ModelRoutes
from killcord_server.http.operator_routes import OperatorRoutes
from killcord_server.http.service import Service
from killcord_server.http.streaming import json_response
from killcord_server.http.uploads import UploadBudget

_RETRY_AFTER_SECONDS = "1"

Views = dict[str, Callable[..., Awaitable[Response]]]


class _App(QuartTrio):
    def create_url_adapter(self, request: BaseRequestWebsocket | None) -> MapAdapter | None:
        """Routes without `Host`: Quart's own reading of a malformed one fails outside any error handler."""
        if request is None:
            return None
        return self.url_map.bind("", default_method=request.method, path_info=request.path)


def build_app(service: Service, access: Access, budget: UploadBudget) -> QuartTrio:
    model, operator = ModelRoutes(service), OperatorRoutes(service, access)
    posts: Views = {
        path: partial(model.generate, dialect.read) for path, dialect in endpoints.ENDPOINTS.items()
    }
    posts |= {
        "/v1/messages/count_tokens": model.count_tokens,
        "/v1/embeddings": model.embed,
        "/tokenize": model.tokenize,
        "/detokenize": model.detokenize,
        "/apply-template": model.apply_template,
        "/models/load": operator.load,
        "/models/unload": operator.unload,
        "/requests/<name>/cancel": operator.cancel,
    }
    gets: Views = {
        "/": operator.page,
        "/health": operator.health,
        "/status": operator.status,
        "/timeline": operator.timeline,
        "/metrics": operator.metrics,
        "/v1/models": operator.models,
        "/v1/models/<path:name>": operator.model,
    }

    app = _App("killcord_server", static_folder=None)
    app.asgi_http_class = cast("Any", partial(Exchange, service.limits, budget))
    app.url_map.merge_slashes = False  # it answers with a redirect, which clients do not follow for a POST
    for method, views in (("POST", posts), ("GET", gets)):
        for path, view in views.items():
            app.add_url_rule(path, path, view, methods=[method])
    app.register_error_handler(Exception, partial(_error_response, service))

    @app.before_request
    async def admit() -> None:
        if request.method == "OPTIONS":  # A browser sends its preflight without the key.
            access.check_origin(request)
        elif request.path != "/health":
            lifetime().control.owner = access.owner(request)

    @app.after_request
    async def share(response: Response) -> Response:
        access.add_cors_headers(request, response)
        return response

    return app


async def _error_response(service: Service, error: Exception) -> Response:
    failure = reported(error)
    if request.method == "POST" and not (lifetime().control.accepted or isinstance(error, ReplyCancelled)):
        service.note("refused", failure.code, f" status={failure.status}")
    response = json_response(endpoints.error_body(request.path, failure), failure.status)
    if failure.status in (429, 503):
        response.headers["Retry-After"] = _RETRY_AFTER_SECONDS
    if failure.status == 401:
        response.headers["WWW-Authenticate"] = 'Basic realm="Killcord"' if request.path == "/" else "Bearer"
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    return response
