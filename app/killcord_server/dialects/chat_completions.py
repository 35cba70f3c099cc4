"""POST /v1/chat/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from killcord import ChatRequest, InvalidRequest, Logprob
from killcord_server.dialects import openai
from killcord_server.dialects.base import Call, Stamp, Unsupported, read_body
from killcord_server.dialects.openai import JSON

_UNSUPPORTED: Unsupported = openai.UNSUPPORTED | {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "reasoning_effort": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "add_generation_prompt": [True],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "verbosity": ["medium"],
    "store": [False],
}


class _Body(openai.Body, kw_only=True):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = 0

    spellings: ClassVar[dict[str, tuple[str, ...]]] = openai.Body.spellings | {"logprobs": ("top_logprobs",)}


def read(data: bytes) -> Call:
    body = read_body(data, _Body, _UNSUPPORTED)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    with body.options() as options:
        if not body.logprobs:
            del options["logprobs"]
        request = ChatRequest(body.messages, **options)
    return Call([request], body.stream, partial(_Encoder, body))


class _Encoder(openai.CompletionEncoder):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: _Body, stamp: Stamp) -> None:
        super().__init__(body, body.logprobs, stamp)
        self._unopened = range(body.n)

    def _openings(self) -> list[JSON]:
        """All at once and in order, since the SDK's accumulator cannot take choice 1 before choice 0."""
        indices, self._unopened = self._unopened, range(0)
        return [
            self._choice(index, {"delta": {"role": "assistant", "content": ""}}, None) for index in indices
        ]

    def _delta(self, text: str | None) -> JSON:
        return {"delta": {} if text is None else {"content": text}}

    def _whole(self, text: str) -> JSON:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> JSON:
        content = [
            _entry(chosen) | {"top_logprobs": [*map(_entry, chosen.alternatives)]} for chosen in logprobs
        ]
        return {"content": content, "refusal": None}


def _entry(logprob: Logprob) -> JSON:
    token, value = openai.spelled(logprob)
    return {"token": token, "logprob": value, "bytes": list(logprob.piece), "id": logprob.token}
