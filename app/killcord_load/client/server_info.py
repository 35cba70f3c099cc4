"""What some servers tell beyond the OpenAI API. Each function returns nothing where a server does not."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from killcord_load.client.client import Client
from killcord_load.client.errors import RequestFailed
from killcord_load.client.values import ChatMessage

_LOAD_METRIC = re.compile(
    rb"^(?:llamacpp:requests_(?:processing|deferred)|vllm:num_requests_(?:running|waiting))"
    rb"(?:\{.*\})? +(\d{1,9})",
    re.MULTILINE,
)


class _Status(msgspec.Struct):
    running: int
    waiting: int
    totals: dict[str, Any] = {}
    process: dict[str, Any] = {}
    most_steps_after_cancel: int | None = None


class _Slot(msgspec.Struct):
    is_processing: bool


class _ListedModel(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_ListedModel]


class _Prompt(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def choose_model(client: Client) -> None:
    """The first that the server lists, unless the client's fields name one."""
    if "model" not in client.fields:
        with suppress(RequestFailed, IndexError):
            client.fields["model"] = (await client.fetch_json("/v1/models", _Models)).data[0].id


async def live_requests(client: Client) -> int | None:
    """From Killcord's /status, llama-server's /slots, or the /metrics of others."""
    with suppress(RequestFailed):
        status = await client.fetch_json("/status", _Status)
        return status.running + status.waiting
    with suppress(RequestFailed):
        return sum(slot.is_processing for slot in await client.fetch_json("/slots", list[_Slot]))
    with suppress(RequestFailed):
        if gauges := _LOAD_METRIC.findall(await client.fetch("/metrics")):
            return sum(map(int, gauges))
    return None


async def figures(client: Client) -> dict[str, int]:
    """Killcord's load, its counts since it started and what its process holds, as far as it has them."""
    with suppress(RequestFailed):
        status = await client.fetch_json("/status", _Status)
        known = status.totals | status.process | msgspec.structs.asdict(status)
        return {name: count for name, count in known.items() if isinstance(count, int)}
    return {}


async def prompt_tokens(client: Client, messages: Sequence[ChatMessage], length: int) -> list[int] | None:
    """The tokens of a chat, if they come to the `length` that the server reported for it."""
    with suppress(RequestFailed):
        chat = client.fields | {"messages": messages}
        prompt = (await client.fetch_json("/apply-template", _Prompt, chat)).prompt
        for add_special in (True, False):  # a template may or may not have spelled the first token itself
            body = {"content": prompt, "add_special": add_special, "parse_special": True}
            tokens = (await client.fetch_json("/tokenize", _Tokens, body)).tokens
            if len(tokens) == length:
                return tokens
    return None
