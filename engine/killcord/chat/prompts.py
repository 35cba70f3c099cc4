"""A request -> the token ids of its prompt."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, get_args

import numpy as np

from killcord.backend.protocol import After, Marker, Tokenizer, Tokens
from killcord.chat.markers import Markers
from killcord.chat.messages import Message, Role
from killcord.chat.template import ChatTemplate
from killcord.errors import InvalidRequest, PromptTooLong
from killcord.requests import ChatRequest, CompletionRequest, Request

# Text is tokenised in stretches, so that the work can be given up half-way, and since some of
# llama.cpp's pre-tokenizers recurse once per character of a word and would overflow the stack.
_STRETCH = 4096
# Places that pre-tokenizers split at anyway, the surest first.
_SEAMS = (re.compile(r"(?s).*[^\W\d_](?= \w)"), re.compile(r"(?s).*[^\W_](?=[\n,.:;\"()/+=、。，])"))  # noqa: RUF001


class Prompter:
    def __init__(self, tokenizer: Tokenizer, template: str | None, ctx: int) -> None:
        self._tokenizer = tokenizer
        self._ctx = ctx
        self._markers = Markers(tokenizer.markers, template or "")
        self._template = ChatTemplate(template, tokenizer.bos_text, tokenizer.eos_text) if template else None
        self._dropped_roles = {role for role in get_args(Role) if self._drops(role)}

    def prompt(self, request: Request, now: datetime, poll: Callable[[], None]) -> Tokens:
        """`poll` is called between stretches of work, and raises to stop it."""
        self._check_ids(request.logit_bias, "logit_bias")
        match request:
            case ChatRequest():
                field, ids = "messages", self._encode(self._render(request, now), "messages", poll)
            case CompletionRequest(prompt=str(text)):
                field, ids = "prompt", self._encode(text, "prompt", poll)
            case CompletionRequest(prompt=given):
                field, ids = "prompt", list(map(int, given))
                self._check_ids(ids, field)
            case _:
                raise InvalidRequest("a request must be a ChatRequest or a CompletionRequest")
        if not ids:
            raise InvalidRequest("the prompt is empty, and the model has no start token", field)
        if len(ids) >= self._ctx:
            raise self._too_long(str(len(ids)), field)
        return np.array(ids, np.int32)

    def _render(self, request: ChatRequest, now: datetime) -> str:
        if self._template is None:
            raise InvalidRequest(
                "this model has no chat template: ask for a completion, or give one with --chat-template",
                "messages",
            )
        for index, message in enumerate(request.conversation):
            if message.role in self._dropped_roles:
                raise InvalidRequest(
                    f"the model's chat template has no place for messages with the role {message.role!r}",
                    f"messages[{index}].role",
                )
        return self._template.render([self._escaped(message) for message in request.conversation], now)

    def _escaped(self, message: Message) -> dict[str, Any]:
        fields = {"content": message.content, "name": message.name, "tool_call_id": message.tool_call_id}
        return {"role": message.role} | {
            name: self._markers.escape(text, from_model=message.role == "assistant")
            for name, text in fields.items()
            if text is not None
        }

    def _drops(self, role: Role) -> bool:
        """Whether the template leaves such messages out without a word, as some do with tool results."""
        probe = "killcord probe"
        before = [] if role == "system" else [{"role": "user", "content": "a"}]
        messages = [*before, {"role": role, "content": probe}, {"role": "user", "content": "b"}]
        try:
            return self._template is not None and probe not in self._template.render(messages, datetime.min)
        except InvalidRequest:
            return False

    def _encode(self, text: str, field: str, poll: Callable[[], None]) -> list[int]:
        ids: list[int] = []
        after: After = "nothing"
        for part in self._markers.split(text):
            for piece in (part,) if isinstance(part, Marker) else _stretches(part):
                # Counting goes on well past the limit, so that the error usually has the exact size.
                if len(ids) > 4 * self._ctx + _STRETCH:
                    raise self._too_long(f"more than {len(ids)}", field)
                if isinstance(piece, Marker):
                    ids.append(piece.token)
                    after = "marker"
                else:
                    poll()
                    ids += self._tokenizer.encode(piece, after)
                    after = "text"
        bos = self._tokenizer.added_bos
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def _check_ids(self, ids: Iterable[int], field: str) -> None:
        size = self._tokenizer.size
        if (stray := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise InvalidRequest(f"{field} has token id {stray}; this model's are 0 to {size - 1}", field)

    def _too_long(self, count: str, field: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {count} tokens, but the maximum context length is {self._ctx} tokens, "
            "of which the reply needs at least one",
            field,
        )


def _stretches(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _STRETCH:
        seams = (seam.match(text, start, start + _STRETCH) for seam in _SEAMS)
        end = next((found.end() for found in seams if found), start + _STRETCH)
        yield text[start:end]
        start = end
    yield text[start:]
