"""What OpenAI's endpoints have in common."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec

from killcord import Choice, Event, Finished, Logprob, Result, Text, Usage
from killcord_server.dialects import anthropic
from killcord_server.dialects.base import JSON, Failure, Stamp
from killcord_server.dialects.encoding import LazyList, sse

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class CompletionEncoder:
    """The envelope of chat and text completions. A subclass says what one choice looks like inside it."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, n: int, stream_options: StreamOptions, with_logprobs: bool, stamp: Stamp) -> None:
        self._n = n
        self._with_logprobs = with_logprobs
        self._with_usage = stream_options.include_usage
        self._head = {"id": self.id_prefix + stamp.id, "created": stamp.created, "model": stamp.model}
        self._finishes: list[Finished] = []

    def events(self, events: Sequence[tuple[int, Event]]) -> Iterator[bytes]:
        for opening in self._openings():
            yield from self._chunk([opening])
        for request, event in events:
            index = request * self._n + event.choice
            if isinstance(event, Finished):
                self._finishes.append(event)
                yield from self._chunk([self._choice(index, self._empty_delta(), None, event)])
            elif delta := self._delta(event):
                logprobs = event.logprobs if isinstance(event, Text) else None
                yield from self._chunk([self._choice(index, delta, logprobs or None)])

    def keep_alive(self) -> Iterator[bytes]:
        """An empty delta: unlike a comment, it reaches the idle timers of SDKs and agents."""
        choices = self._openings() or [self._choice(0, self._empty_delta(), None)]
        return self._chunk(choices)

    def end(self) -> Iterator[bytes]:
        if self._with_usage:
            yield from self._chunk([], self._usage())
        yield b"data: [DONE]\n\n"

    def error(self, failure: Failure) -> Iterator[bytes]:
        return sse(error_body(failure))

    def whole(self, results: Sequence[Result]) -> JSON:
        choices = [choice for result in results for choice in result.choices]
        self._finishes += (choice.finished for choice in choices)

        def described(index: int) -> JSON:
            choice = choices[index]
            logprobs = choice.logprobs if self._with_logprobs else None
            return self._choice(index, self._whole(choice), logprobs, choice.finished)

        lazy = LazyList(described, range(len(choices)), at_once=1)
        return self._head | {"object": self.whole_object, "choices": lazy, "usage": self._usage()}

    def _openings(self) -> list[JSON]:
        return []

    def _delta(self, event: Event) -> JSON | None:
        raise NotImplementedError

    def _empty_delta(self) -> JSON:
        raise NotImplementedError

    def _whole(self, choice: Choice) -> JSON:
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

    def _chunk(self, choices: list[JSON], usage: JSON | None = None) -> Iterator[bytes]:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return sse(chunk | {"usage": usage} if self._with_usage else chunk)

    def _usage(self) -> JSON:
        usage = Usage.of(self._finishes)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            },
        }


def spelled(logprob: Logprob) -> tuple[str, float]:
    return logprob.piece.decode(errors="backslashreplace"), max(logprob.logprob, _LOWEST_LOGPROB)


def logprob_entries(logprobs: Sequence[Logprob]) -> LazyList:
    return LazyList(lambda one: _entry(one) | {"top_logprobs": [*map(_entry, one.alternatives)]}, logprobs)


def _entry(logprob: Logprob) -> JSON:
    token, value = spelled(logprob)
    return {"token": token, "logprob": value, "bytes": list(logprob.piece), "id": logprob.token}


def error_body(failure: Failure) -> JSON:
    kind = _ERROR_TYPES.get(
        failure.status, "server_error" if failure.status >= 500 else "invalid_request_error"
    )
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}}


def model_card(name: str, created: int, ctx: int | None) -> JSON:
    """Both APIs have their models at one path, so a card has the fields of both."""
    card = {"id": name, "object": "model", "created": created, "owned_by": "killcord"}
    return card | {"max_model_len": ctx} | anthropic.model_fields(name, created, ctx)
