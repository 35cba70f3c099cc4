"""What each path does."""

import logging
import time
from collections.abc import Callable
from functools import partial

import msgspec
import trio
from quart import Response, request
from quart_trio import QuartTrio
from werkzeug.exceptions import MethodNotAllowed, RequestEntityTooLarge

from killcord import ChatRequest, Engine, EngineUnavailable
from killcord_server.dialects import chat_completions, completions, openai, tokens
from killcord_server.dialects.base import Call, Stamp
from killcord_server.http.exchange import Exchange, request_resources
from killcord_server.http.failures import failure_of
from killcord_server.http.streaming import stream
from killcord_server.limits import Limits

logger = logging.getLogger("killcord.request")

_RETRY_AFTER_SECONDS = "1"


def build_app(engine: Engine, limits: Limits) -> QuartTrio:
    routes = _Routes(engine, limits)
    app = QuartTrio("killcord_server", static_folder=None)
    app.asgi_http_class = Exchange
    app.config.update(MAX_CONTENT_LENGTH=limits.body_bytes, BODY_TIMEOUT=limits.upload_seconds)
    app.url_map.merge_slashes = False  # it answers with a redirect, which clients do not follow for a POST
    app.register_error_handler(Exception, _error_response)
    for path, read in {
        "/v1/chat/completions": chat_completions.read,
        "/v1/completions": completions.read,
    }.items():
        app.add_url_rule(path, path, partial(routes.generate, read), methods=["POST"])
    app.add_url_rule("/tokenize", view_func=routes.tokenize, methods=["POST"])
    app.add_url_rule("/detokenize", view_func=routes.detokenize, methods=["POST"])
    app.add_url_rule("/apply-template", view_func=routes.apply_template, methods=["POST"])
    app.add_url_rule("/v1/models", view_func=routes.models)
    app.add_url_rule("/v1/models/<path:name>", view_func=routes.model)
    app.add_url_rule("/health", view_func=routes.health)
    app.add_url_rule("/status", view_func=routes.status)
    return app


class _Routes:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._limits = limits
        self._model = openai.model_card(engine.info, created=int(time.time()))

    async def generate(self, read: Callable[[bytes], Call]) -> Response:
        # Once a request is accepted the library logs it. Until then, that is up to us.
        try:
            call = read(await self._body())
            group = await request_resources().enter_async_context(self._engine.group(call.requests))
        except trio.Cancelled:
            logger.info("id=- outcome=cancelled cause=not_yet_queued")
            raise
        except Exception as error:
            failure = failure_of(error)
            logger.info("id=- outcome=refused cause=%s status=%d", failure.code, failure.status)
            raise
        encoder = call.encoder(
            Stamp(group.ids[0], self._engine.info.model, int(time.time()), group.prompt_tokens)
        )
        if call.streamed:
            return await stream(group, encoder, self._limits.keep_alive_seconds)
        return _json(encoder.whole(await group.collect()))

    async def tokenize(self) -> Response:
        body = tokens.read_tokenize(await self._body())
        ids = await self._engine.tokenize(body.content, add_bos=body.add_special, markers=body.parse_special)
        if body.with_pieces:
            return _json({"tokens": list(map(tokens.with_piece, ids, await self._engine.pieces(ids)))})
        return _json({"tokens": ids})

    async def detokenize(self) -> Response:
        return _json(
            {"content": await self._engine.detokenize(tokens.read_detokenize(await self._body()).tokens)}
        )

    async def apply_template(self) -> Response:
        (chat,) = chat_completions.read(await self._body()).requests
        assert isinstance(chat, ChatRequest)
        return _json({"prompt": await self._engine.render(chat)})

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        return _json(self._model)

    async def health(self) -> Response:
        if problem := self._engine.status().problem:
            raise EngineUnavailable(problem)
        return _json({"status": "ok"})

    async def status(self) -> Response:
        status = self._engine.status()
        load = {"running": status.running, "waiting": status.waiting, "healthy": status.healthy}
        return _json(load | msgspec.to_builtins(self._engine.info) | msgspec.to_builtins(status))

    async def _body(self) -> bytes:
        try:
            return await request.get_data(cache=False, as_text=False, parse_form_data=False)
        except RequestEntityTooLarge:
            raise RequestEntityTooLarge(f"the body is larger than {self._limits.body_bytes} bytes") from None


async def _error_response(error: Exception) -> Response:
    failure = failure_of(error)
    response = _json(openai.error_body(failure), failure.status)
    if failure.status in (429, 503):
        response.headers["Retry-After"] = _RETRY_AFTER_SECONDS
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    return response


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, content_type="application/json")
