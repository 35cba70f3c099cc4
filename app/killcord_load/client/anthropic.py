"""Anthropic's messages, from the client's side: chats without a schema. No I/O."""

from typing import Any

import msgspec

from killcord_load.client.decoding import error_message, read_json
from killcord_load.client.values import Ask, Message, Part, Usage


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int = 0


class _Content(msgspec.Struct):
    text: str = ""
    thinking: str = ""
    stop_reason: str | None = None


class _Opening(msgspec.Struct):
    usage: _Usage | None = None


class _Answer(msgspec.Struct):
    """A whole message, or any event of a stream."""

    content: list[_Content] = []
    delta: _Content | None = None
    message: _Opening | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


def headers_of(api_key: str | None) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})


def path_of(ask: Ask) -> str:
    return "/v1/messages"


def body_of(ask: Ask, streamed: bool) -> dict[str, Any]:
    chat = [Message("user", ask.prompt)] if isinstance(ask.prompt, str) else ask.prompt
    body: dict[str, Any] = {
        "messages": [message for message in chat if message.role != "system"],
        "max_tokens": ask.max_tokens,
        "temperature": ask.temperature,
        "stream": streamed,
    }
    if system := "\n\n".join(message.content for message in chat if message.role == "system"):
        body["system"] = system
    return body


def read_part(data: bytes) -> Part:
    if data == b"[DONE]":  # some gateways add OpenAI's ending
        return Part()
    answer = read_json(data, _Answer)
    if answer.error:
        return Part(error=error_message(data))
    said = [answer.delta] if answer.delta else answer.content
    finished = bool(answer.stop_reason or (answer.delta and answer.delta.stop_reason))
    usage = answer.message.usage if answer.message else answer.usage
    return Part("".join(block.thinking + block.text for block in said), finished, _usage(usage))


def _usage(usage: _Usage | None) -> Usage | None:
    if usage is None:
        return None
    cached = usage.cache_read_input_tokens
    prompt_tokens = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0) + (cached or 0)
    return Usage(prompt_tokens, usage.output_tokens, cached)
