"""Anthropic's messages, from the client's side: chats without a schema. No I/O."""

from typing import Any

import msgspec

from killcord_load.client.errors import error_message, read_json
from killcord_load.client.values import ChatMessage, Part, Query, ReportedUsage


class _AnthropicUsage(msgspec.Struct):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int = 0


class _AnthropicContent(msgspec.Struct):
    text: str = ""
    thinking: str = ""
    stop_reason: str | None = None


class _MessageStart(msgspec.Struct):
    usage: _AnthropicUsage | None = None


class _AnthropicAnswer(msgspec.Struct):
    """A whole message, or any event of a stream."""

    content: list[_AnthropicContent] = []
    delta: _AnthropicContent | None = None
    message: _MessageStart | None = None
    stop_reason: str | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


def headers_of(api_key: str | None) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})


def path_of(query: Query) -> str:
    return "/v1/messages"


def body_of(query: Query, streamed: bool) -> dict[str, Any]:
    chat = [ChatMessage("user", query.prompt)] if isinstance(query.prompt, str) else query.prompt
    body: dict[str, Any] = {
        "messages": [message for message in chat if message.role != "system"],
        "max_tokens": query.max_tokens,
        "temperature": query.temperature,
        "stream": streamed,
    }
    if system := "\n\n".join(message.content for message in chat if message.role == "system"):
        body["system"] = system
    return body


def read_part(data: bytes) -> Part:
    if data == b"[DONE]":  # some gateways add OpenAI's ending
        return Part()
    answer = read_json(data, _AnthropicAnswer)
    if answer.error:
        return Part(error=error_message(data))
    said = [answer.delta] if answer.delta else answer.content
    finished = bool(answer.stop_reason or (answer.delta and answer.delta.stop_reason))
    usage = answer.message.usage if answer.message else answer.usage
    return Part("".join(block.thinking + block.text for block in said), finished, _usage(usage))


def _usage(usage: _AnthropicUsage | None) -> ReportedUsage | None:
    if usage is None:
        return None
    cached = usage.cache_read_input_tokens
    prompt_tokens = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0) + (cached or 0)
    return ReportedUsage(prompt_tokens, usage.output_tokens, cached)
