"""Finds out what a server takes, with a few requests that also warm it up."""

from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import trio

from killcord import KillcordError
from killcord_load.client import server_info
from killcord_load.client.client import Client
from killcord_load.client.errors import HttpError, RequestFailed
from killcord_load.client.receiving import ReceivedReply
from killcord_load.client.values import ChatMessage, Query
from killcord_load.client.wire import Address
from killcord_load.leaving import Way
from killcord_load.storm.plan import WAYS, StormPlan
from killcord_load.storm.script import Prompts
from killcord_load.text.writer import TokenScale, calibrate

_GREETING = Query([ChatMessage("user", "Good morning.")], max_tokens=8)
_TYPICAL_SCALE = TokenScale(characters_per_token=4, template_tokens=0)
_HTTP2_SECONDS = 5


@dataclass(frozen=True, slots=True)
class StormTarget:
    client: Client
    prompts: Prompts
    ways: list[Way]
    skipped: dict[str, str]
    notes: list[str]


async def warm_up(plan: StormPlan) -> StormTarget:
    client = Client(Address.parse(plan.url), plan.fields, api=plan.api, api_key=plan.api_key)
    notes, skipped = [], {}
    try:
        with trio.fail_after(plan.timeout_seconds):
            await server_info.choose_model(client)
            greeting = await _greet(client)
            scale = await _scale(client)
    except trio.TooSlowError:
        raise KillcordError(f"{client.address} did not answer within {plan.timeout_seconds:g} s") from None
    if not client.sends_extensions:
        notes.append("The server refused ignore_eos or a sampling field, so replies may end early.")
    if greeting.usage is None:
        notes.append("The server's streams have no usage, so each part with text counts as one token.")
    if scale is None:
        notes.append("The server's tokens could not be measured, so prompts take four characters for one.")
    if "h2-reset" in plan.ways and not await _speaks_http2(client):
        skipped["h2-reset"] = f"the server does not take HTTP/2 over {client.address.scheme}"
    ways = [way for way in WAYS if way in plan.ways and way not in skipped]
    prompts = Prompts(plan.seed, scale or _TYPICAL_SCALE, max(plan.prompt_tokens, plan.prefill_tokens))
    return StormTarget(client, prompts, ways, skipped, notes)


async def _greet(client: Client) -> ReceivedReply:
    try:
        return await client.ask(_GREETING, streamed=True)
    except HttpError as refusal:
        if refusal.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            raise
    client.sends_extensions = False
    return await client.ask(_GREETING, streamed=True)


async def _scale(client: Client) -> TokenScale | None:
    with suppress(RequestFailed):
        return await calibrate(client)
    return None


async def _speaks_http2(client: Client) -> bool:
    with trio.move_on_after(_HTTP2_SECONDS), suppress(RequestFailed):
        with suppress(HttpError):  # any status is an answer
            await client.fetch("/v1/models", http2=True)
        return True
    return False
