"""A server on a loopback port, inside the test's own trio run."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import openai
import trio

import killcord
from killcord.backend.protocol import Loader
from killcord_server.http.service import Service
from killcord_server.server import listen, open_service, serve, url_of
from killcord_server.settings import Limits
from support.engines import HI

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
# Every endpoint that computes, with a body for a given prompt.
ENDPOINTS = {
    CHAT: lambda prompt: {"messages": [{"role": "user", "content": prompt}]},
    COMPLETIONS: lambda prompt: {"prompt": prompt},
    "/v1/messages": lambda prompt: {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8000},
    "/v1/responses": lambda prompt: {"input": prompt},
}


@dataclass
class Server:
    engine: killcord.Engine
    url: str
    port: int
    http: httpx.AsyncClient
    stop: trio.Event
    service: Service

    def openai(self):
        return openai.AsyncOpenAI(base_url=self.url + "/v1", api_key="none", max_retries=0)

    async def chat(self, **fields):
        return await self.http.post(CHAT, json={"messages": HI} | fields)

    async def status(self):
        return (await self.http.get("/status")).json()


@asynccontextmanager
async def serving(model, limits=None, *, others=None, access=None, tls=None, **settings):
    """`others` maps more names to models, which are not loaded at the start."""

    def opener(source):
        return lambda observer: killcord.open_engine(source, observer=observer, **settings)

    limits = limits or Limits()
    name = "scripted" if isinstance(model, Loader) else (await killcord.fetch_model(model)).name
    openers = [(name, opener(source)) for name, source in {name: model, **(others or {})}.items()]
    async with open_service(openers, limits) as service, trio.open_nursery() as nursery:
        async with service.models.all[0].use() as engine:
            listeners = await listen("127.0.0.1", 0, limits)
        url, port = url_of(listeners[0], secure=bool(tls)), listeners[0].socket.getsockname()[1]
        stop = trio.Event()
        nursery.start_soon(serve, service, listeners, stop.wait, access, tls)
        unlimited = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=url, timeout=60, limits=unlimited, verify=False) as http:
            yield Server(engine, url, port, http, stop, service)
        nursery.cancel_scope.cancel()


def events_of(text):
    """The JSON of each server-sent event, and "[DONE]" as it is."""
    payloads = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def streamed_text(text):
    choices = [
        choice for event in events_of(text) if event != "[DONE]" for choice in event.get("choices", [])
    ]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)
