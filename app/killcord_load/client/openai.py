"""OpenAI's chat and text completions, from the client's side. No I/O."""

from typing import Any

import msgspec

from killcord_load.client.errors import error_message, read_json
from killcord_load.client.values import Part, Query, ReportedUsage


class _OpenAiContent(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _OpenAiContent | None = None
    message: _OpenAiContent | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _OpenAiUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(msgspec.Struct):
    prompt_n: int | None = None


class _OpenAiAnswer(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _OpenAiUsage | None = None
    timings: _Timings | None = None
    error: Any = None


def headers_of(api_key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def path_of(query: Query) -> str:
    return "/v1/completions" if isinstance(query.prompt, str) else "/v1/chat/completions"


def body_of(query: Query, streamed: bool) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt" if isinstance(query.prompt, str) else "messages": query.prompt,
        "max_tokens": query.max_tokens,
        "temperature": query.temperature,
    }
    if query.schema is not None:
        schema = {"name": "record", "strict": True, "schema": query.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if query.favoured_token is not None:
        body["logit_bias"] = {str(query.favoured_token): 100}
    if streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def read_part(data: bytes) -> Part:
    if data == b"[DONE]":
        return Part()
    answer = read_json(data, _OpenAiAnswer)
    if answer.error:
        return Part(error=error_message(data))
    choice = answer.choices[0] if answer.choices else _Choice()
    said = choice.delta or choice.message or _OpenAiContent(choice.text)
    text = (said.reasoning_content or said.reasoning or "") + (said.content or "")
    return Part(text, bool(choice.finish_reason), _usage(answer))


def _usage(answer: _OpenAiAnswer) -> ReportedUsage | None:
    if (usage := answer.usage) is None:
        return None
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    if cached is None and answer.timings and answer.timings.prompt_n is not None:
        cached = usage.prompt_tokens - answer.timings.prompt_n
    return ReportedUsage(usage.prompt_tokens, usage.completion_tokens, cached)
