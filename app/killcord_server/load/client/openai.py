"""OpenAI's chat and text completions, from the client's side. No I/O."""

from typing import Any, TypeVar

import msgspec

from killcord_server.load.client.errors import RequestFailed, quoted
from killcord_server.load.client.values import Ask, Part, Usage

_Shape = TypeVar("_Shape")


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


def path_of(ask: Ask) -> str:
    return "/v1/completions" if isinstance(ask.prompt, str) else "/v1/chat/completions"


def body_of(ask: Ask, streamed: bool) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt" if isinstance(ask.prompt, str) else "messages": ask.prompt,
        "max_tokens": ask.max_tokens,
        "seed": ask.seed,
        "temperature": ask.temperature,
        "top_k": ask.top_k,
        "top_p": ask.top_p,
        "min_p": ask.min_p,
    }
    if ask.schema is None:
        body["ignore_eos"] = True
    else:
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
        raise RequestFailed(f"the server reported an error: {quoted(error_message(data))}")
    choice = answer.choices[0] if answer.choices else _Choice()
    said = choice.delta or choice.message or _Content(choice.text)
    text = (said.reasoning_content or said.reasoning or "") + (said.content or "")
    return Part(text, bool(choice.finish_reason), _usage(answer))


def error_message(data: bytes) -> str:
    try:
        return str(read_json(data, _Answer).error["message"])
    except (RequestFailed, TypeError, KeyError):
        return data.decode(errors="replace")


def read_json(data: bytes, shape: type[_Shape]) -> _Shape:
    try:
        # Some servers pass on a model's broken UTF-8 as it is.
        return msgspec.json.decode(data.decode(errors="replace"), type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestFailed(f"the answer is not the JSON expected: {quoted(str(error))}") from None


def _usage(answer: _Answer) -> Usage | None:
    if (usage := answer.usage) is None:
        return None
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    if cached is None and answer.timings and answer.timings.prompt_n is not None:
        cached = usage.prompt_tokens - answer.timings.prompt_n
    return Usage(usage.prompt_tokens, usage.completion_tokens, cached)
