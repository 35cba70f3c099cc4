"""OpenAI's chat and text completions, from the client's side. No I/O."""

from typing import Any

import msgspec

from killcord_load.client.decoding import error_message, read_json
from killcord_load.client.values import Ask, Part, Usage


class _Content(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Content | None = None
    message: _Content | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(msgspec.Struct):
    prompt_n: int | None = None


class _Answer(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


def headers_of(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def path_of(ask: Ask) -> str:
    return "/v1/completions" if isinstance(ask.prompt, str) else "/v1/chat/completions"


def body_of(ask: Ask, streamed: bool) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt" if isinstance(ask.prompt, str) else "messages": ask.prompt,
        "max_tokens": ask.max_tokens,
        "temperature": ask.temperature,
    }
    if ask.schema is not None:
        schema = {"name": "record", "strict": True, "schema": ask.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def read_part(data: bytes) -> Part:
    if data == b"[DONE]":
        return Part()
    answer = read_json(data, _Answer)
    if answer.error:
        return Part(error=error_message(data))
    choice = answer.choices[0] if answer.choices else _Choice()
    said = choice.delta or choice.message or _Content(choice.text)
    text = (said.reasoning_content or said.reasoning or "") + (said.content or "")
    return Part(text, bool(choice.finish_reason), _usage(answer))


def _usage(answer: _Answer) -> Usage | None:
    if (usage := answer.usage) is None:
        return None
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    if cached is None and answer.timings and answer.timings.prompt_n is not None:
        cached = usage.prompt_tokens - answer.timings.prompt_n
    return Usage(usage.prompt_tokens, usage.completion_tokens, cached)
