"""The paths that use a model."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio
from quart import Response

from killcord import ChatRequest, Engine
from killcord_server.dialects import embeddings, endpoints, tokens
from killcord_server.dialects.base import Call, Stamp
from killcord_server.http.exchange import lifetime
from killcord_server.http.service import Service
from killcord_server.http.streaming import json_response, stream

_Answer = TypeVar("_Answer")


class ModelRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def generate(self, read: Callable[[bytes], Call]) -> Response:
        life, service = lifetime(), self._service
        control = life.control
        with self._computing():
            call = await service.read(read)
            name, engine = await service.engine(call.model)
            scope = engine.group(call.requests, id=control.id, owner=control.owner)
            with call.names.in_refusals():
                group = control.accepted = await life.resources.enter_async_context(scope)
            sampling = engine.info.sampling.of(call.requests[0])
            encoder = call.encoder(Stamp(control.id, name, int(time.time()), group.prompt_tokens, sampling))
            if call.streamed:
                return await stream(group, encoder, service.limits.keep_alive_seconds)
            return json_response(encoder.whole(await group.collect()))

    async def embed(self) -> Response:
        life = lifetime()
        with self._computing():
            body = await self._service.read(embeddings.read)
            name, engine = await self._service.engine(body.model)
            embeddings.check(body, engine.info)
            scope = engine.embedding(body.inputs, id=life.control.id)
            group = life.control.accepted = await life.resources.enter_async_context(scope)
            result = await group.collect()
        return json_response(embeddings.reply(body, name, result))

    async def count_tokens(self) -> Response:
        count = await self._about_chat("/v1/messages", Engine.count_tokens)
        return json_response(endpoints.count_tokens_body(count))

    async def apply_template(self) -> Response:
        return json_response({"prompt": await self._about_chat("/v1/chat/completions", Engine.render)})

    async def tokenize(self) -> Response:
        with self._computing():
            body = await self._service.read(tokens.read_tokenize)
            _, engine = await self._service.engine(body.model)
            ids = await engine.token_array(body.content, add_bos=body.add_special, markers=body.parse_special)
            if not body.with_pieces:
                return json_response(tokens.reply(ids))
            size = engine.info.vocabulary
            wanted = ids if len(ids) < size else range(size)
            return json_response(
                tokens.reply(ids, dict(zip(wanted, await engine.pieces(wanted), strict=True)))
            )

    async def detokenize(self) -> Response:
        with self._computing():
            body = await self._service.read(tokens.read_detokenize)
            _, engine = await self._service.engine(body.model)
            return json_response({"content": await engine.detokenize(body.tokens)})

    async def _about_chat(
        self, path: str, ask: Callable[[Engine, ChatRequest], Awaitable[_Answer]]
    ) -> _Answer:
        with self._computing():
            call = await self._service.read(endpoints.ENDPOINTS[path].read)
            (chat,) = call.requests
            assert isinstance(chat, ChatRequest)
            _, engine = await self._service.engine(call.model)
            with call.names.in_refusals():
                return await ask(engine, chat)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Makes the request one that can be cancelled by id, can time out, and is waited for in a drain."""
        life, service = lifetime(), self._service
        life.resources.enter_context(service.tracking(life.control))
        with life.control.stoppable(life.nursery):
            try:
                yield
            except trio.Cancelled:
                if not life.control.accepted:
                    service.note("cancelled", life.control.cause or "not_yet_queued")
                raise
