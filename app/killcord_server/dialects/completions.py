"""POST /v1/completions."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from killcord import Choice, CompletionRequest, Event, InvalidRequest, Logprob, Text
from killcord_server.dialects import openai
from killcord_server.dialects.base import JSON, Call, Stamp, Unsupported
from killcord_server.dialects.encoding import LazyList
from killcord_server.dialects.options import CommonBody

MAX_CHOICES = 2048  # prompts times n

_UNSUPPORTED: Unsupported = {"echo": [False], "suffix": [""], "prompt_logprobs": []}


class _CompletionsBody(CommonBody, kw_only=True):
    prompt: str | list[Any]
    logprobs: int | None = None
    n: int = 1
    best_of: int = 1
    stream_options: openai.StreamOptions = openai.StreamOptions()


def read(data: bytes) -> Call:
    body, options = _CompletionsBody.read(data, _UNSUPPORTED)
    if body.best_of not in (1, body.n):
        raise InvalidRequest("best_of is not supported, unless it equals n", "best_of")
    if body.prompt == []:
        raise InvalidRequest("prompt is an empty list", "prompt")
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts: list[Any] = [body.prompt] if is_one else list(body.prompt)
    if len(prompts) > 1 and len(prompts) * max(body.n, 1) > MAX_CHOICES:
        raise InvalidRequest(
            f"{len(prompts)} prompts with n={body.n} are over {MAX_CHOICES} choices", "prompt"
        )
    with options.names.in_refusals():
        first = CompletionRequest(prompts[0], n=body.n, logprobs=body.logprobs, **options.values)
    requests = [first, *map(first.with_prompt, prompts[1:])]
    return Call(requests, body.stream, partial(_TextEncoder, body), body.model, options.names)


class _TextEncoder(openai.CompletionEncoder):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, body: _CompletionsBody, stamp: Stamp) -> None:
        super().__init__(body.n, body.stream_options, body.logprobs is not None, stamp)
        self._characters = Counter[int]()

    def _delta(self, event: Event) -> JSON | None:
        return {"text": event.text} if isinstance(event, Text) else None

    def _empty_delta(self) -> JSON:
        return {"text": ""}

    def _whole(self, choice: Choice) -> JSON:
        return {"text": choice.text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> JSON:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._characters[index])
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in logprob.piece)
        chosen = [openai.spelled(logprob) for logprob in logprobs]
        return {
            "tokens": [token for token, _ in chosen],
            "token_logprobs": [value for _, value in chosen],
            "top_logprobs": LazyList(
                lambda one: dict(map(openai.spelled, (*one.alternatives, one))), logprobs
            ),
            "text_offset": offsets,
        }
