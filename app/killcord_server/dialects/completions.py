"""POST /v1/completions."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from killcord import CompletionRequest, InvalidRequest, Logprob
from killcord_server.dialects import openai
from killcord_server.dialects.base import Call, Stamp, Unsupported, read_body
from killcord_server.dialects.openai import JSON

MAX_CHOICES = 2048  # prompts times n

_UNSUPPORTED: Unsupported = openai.UNSUPPORTED | {"echo": [False], "suffix": [""], "prompt_logprobs": []}


class _Body(openai.Body, kw_only=True):
    prompt: str | list[Any]
    logprobs: int | None = None
    best_of: int = 1

    spellings: ClassVar[dict[str, tuple[str, ...]]] = openai.Body.spellings | {"logprobs": ("logprobs",)}


def read(data: bytes) -> Call:
    body = read_body(data, _Body, _UNSUPPORTED)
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
    with body.options() as options:
        first = CompletionRequest(prompts[0], **options)
    return Call([first, *map(first.with_prompt, prompts[1:])], body.stream, partial(_Encoder, body))


class _Encoder(openai.CompletionEncoder):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, body: _Body, stamp: Stamp) -> None:
        super().__init__(body, body.logprobs is not None, stamp)
        self._characters = Counter[int]()

    def _delta(self, text: str | None) -> JSON:
        return {"text": text or ""}

    def _whole(self, text: str) -> JSON:
        return {"text": text}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> JSON:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._characters[index])
            self._characters[index] += sum(byte & 0xC0 != 0x80 for byte in logprob.piece)
        chosen = [openai.spelled(logprob) for logprob in logprobs]
        return {
            "tokens": [token for token, _ in chosen],
            "token_logprobs": [value for _, value in chosen],
            "top_logprobs": [dict(map(openai.spelled, (*one.alternatives, one))) for one in logprobs],
            "text_offset": offsets,
        }
