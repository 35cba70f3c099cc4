"""What OpenAI's chat and text completions have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import msgspec

from killcord import EngineInfo, Event, Finished, InvalidRequest, Logprob, Result, Text, Usage
from killcord_server.dialects.base import Failure, Stamp, Unsupported, sse

JSON = dict[str, Any]

# Fields of llama-server and vLLM that would change the output, with the values that would not.
UNSUPPORTED: Unsupported = {
    "response_format": [{"type": "text"}],
    "grammar": [""],
    "json_schema": [],
    "guided_json": [],
    "guided_regex": [],
    "guided_choice": [],
    "guided_grammar": [],
    "structured_outputs": [],
    "bad_words": [[]],
    "allowed_token_ids": [],
    "include_stop_str_in_output": [False],
    "n_probs": [0],
    "typical_p": [1],
    "mirostat": [0],
    "dynatemp_range": [0],
    "dry_multiplier": [0],
    "xtc_probability": [0],
    "top_n_sigma": [-1, 0],
    "repeat_last_n": [64],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "lora": [[]],
}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    n_predict: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int = 1
    ignore_eos: bool = False
    cache_salt: str | None = None
    cache_prompt: bool = True

    # The library's options, each with the fields that can set it, the one that wins first.
    spellings: ClassVar[dict[str, tuple[str, ...]]] = {
        "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
        "namespace": ("cache_salt",),
        "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
        **{name: (name,) for name in ("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias")},
        **{name: (name,) for name in ("presence_penalty", "frequency_penalty", "stop", "n", "ignore_eos")},
    }

    @contextmanager
    def options(self) -> Iterator[JSON]:
        """The library's options. A refusal of one in the block is worded with the client's name for it."""
        given = {
            option: name
            for option, names in self.spellings.items()
            for name in reversed(names)
            if getattr(self, name) is not None
        }
        options = {option: getattr(self, name) for option, name in given.items()}
        # Clients of llama-server and vLLM write -1 for "none".
        for option, nothing in (("max_tokens", None), ("seed", None), ("top_k", 0)):
            if options.get(option) == -1:
                options[option] = nothing
        if not self.cache_prompt:
            options["namespace"] = None
        try:
            yield options
        except InvalidRequest as error:
            if error.field not in given:
                raise
            name = given[error.field]
            raise InvalidRequest(str(error).replace(error.field, name, 1), name) from None


class CompletionEncoder:
    """The envelope of both APIs. A subclass says what one choice looks like inside it."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, body: Body, with_logprobs: bool, stamp: Stamp) -> None:
        self._n = body.n
        self._with_logprobs = with_logprobs
        self._with_usage = body.stream_options.include_usage
        self._head = {"id": self.id_prefix + stamp.id, "created": stamp.created, "model": stamp.model}
        self._finishes: list[Finished] = []

    def events(self, events: Sequence[tuple[int, Event]]) -> bytes:
        choices = self._openings()
        for request, event in events:
            index = request * self._n + event.choice
            if isinstance(event, Text):
                choices.append(self._choice(index, self._delta(event.text), event.logprobs or None))
            elif isinstance(event, Finished):
                self._finishes.append(event)
                choices.append(self._choice(index, self._delta(None), None, event))
        return b"".join(self._chunk([choice]) for choice in choices)

    def keep_alive(self) -> bytes:
        """An empty delta: unlike a comment, it reaches the idle timers of SDKs and agents."""
        choices = self._openings() or [self._choice(0, self._delta(None), None)]
        return self._chunk(choices)

    def end(self) -> bytes:
        return (self._chunk([], self._usage()) if self._with_usage else b"") + b"data: [DONE]\n\n"

    def error(self, failure: Failure) -> bytes:
        return sse(error_body(failure))

    def whole(self, results: Sequence[Result]) -> JSON:
        choices = []
        for index, choice in enumerate(choice for result in results for choice in result.choices):
            self._finishes.append(choice.finished)
            logprobs = choice.logprobs if self._with_logprobs else None
            choices.append(self._choice(index, self._whole(choice.text), logprobs, choice.finished))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _openings(self) -> list[JSON]:
        return []

    def _delta(self, text: str | None) -> JSON:
        raise NotImplementedError

    def _whole(self, text: str) -> JSON:
        raise NotImplementedError

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> JSON:
        raise NotImplementedError

    def _choice(
        self, index: int, content: JSON, logprobs: Sequence[Logprob] | None, finished: Finished | None = None
    ) -> JSON:
        choice = {"index": index, **content, "logprobs": None, "finish_reason": None}
        if logprobs is not None:
            choice["logprobs"] = self._logprobs(index, logprobs)
        if finished:
            choice |= {"finish_reason": finished.reason, "finish_cause": finished.cause}
        return choice

    def _chunk(self, choices: list[JSON], usage: JSON | None = None) -> bytes:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return sse(chunk | {"usage": usage} if self._with_usage else chunk)

    def _usage(self) -> JSON:
        usage = Usage.of(self._finishes)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def spelled(logprob: Logprob) -> tuple[str, float]:
    return logprob.piece.decode(errors="backslashreplace"), max(logprob.logprob, _LOWEST_LOGPROB)


def error_body(failure: Failure) -> JSON:
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    if failure.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}}


def model_card(info: EngineInfo, created: int) -> JSON:
    card = {"id": info.model, "object": "model", "created": created, "owned_by": "killcord"}
    return card | {"max_model_len": info.ctx}
