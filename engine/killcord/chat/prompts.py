"""A request -> its prompt."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

import numpy as np

from killcord.backend.protocol import Tokenizer, Tokens
from killcord.chat.encoding import STRETCH, Encoding
from killcord.chat.layout import Prompt
from killcord.chat.messages import Message
from killcord.chat.prepared import Prepared
from killcord.chat.roles import Roles
from killcord.chat.template import ChatTemplate
from killcord.errors import InvalidRequest, PromptTooLong
from killcord.requests import ChatRequest, CompletionRequest, Request

_CHARACTERS_PER_TOKEN = 64  # more than any real text has, so a longer one is refused unread


class Prompter:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self.encoding = Encoding(tokenizer, template or "")
        self.reply_markers: Collection[int] = ()  # invisible tokens that a reply spells out
        self._template = ChatTemplate(template, tokenizer.bos_text, tokenizer.eos_text) if template else None
        self._roles = Roles(self._template) if self._template else None

    def prepare(self, request: Request, ctx: int, now: datetime, poll: Callable[[], None]) -> Prepared:
        return Prepared(self._prompt(request, ctx, now, poll))

    def _prompt(self, request: Request, ctx: int, now: datetime, poll: Callable[[], None]) -> Prompt:
        """`poll` is called between stretches of work, and raises to stop it."""
        field = "messages" if isinstance(request, ChatRequest) else "prompt"

        def too_long(count: str) -> PromptTooLong:
            return PromptTooLong(
                f"the prompt has {count} tokens, but the maximum context length is {ctx} tokens, "
                "of which the reply needs at least one",
                field,
            )

        def check(count: int) -> None:
            poll()
            # Counting goes on well past the limit, so that the error usually has the exact size.
            if count > 4 * ctx + STRETCH:
                raise too_long(f"more than {count}")

        def tokens(ids: list[int]) -> Tokens:
            if not ids:
                raise InvalidRequest("the prompt is empty, and the model has no start token", field)
            if len(ids) >= ctx:
                raise too_long(str(len(ids)))
            return np.array(ids, np.int32)

        self.encoding.checked([max(request.logit_bias, default=0)], "logit_bias")
        if request.size > _CHARACTERS_PER_TOKEN * (ctx + STRETCH):
            raise too_long(f"more than {request.size // _CHARACTERS_PER_TOKEN}")
        if isinstance(request, ChatRequest):
            layout = self.encoding.encode(self.render(request, now), check)
            return layout.conversation(tokens(layout.ids), request.conversation)
        assert isinstance(request, CompletionRequest)
        if isinstance(request.prompt, str):
            layout = self.encoding.encode(request.prompt, check)
            return Prompt.raw(tokens(layout.ids), [layout.token_at(at) for at in request.checkpoints])
        return Prompt.raw(tokens(self.encoding.checked(request.prompt, field)), request.checkpoints)

    def render(self, request: ChatRequest, now: datetime) -> str:
        """The template's output, in which what the messages say is escaped."""
        if self._template is None or self._roles is None:
            raise InvalidRequest(
                "this model has no chat template: ask for a completion, or give one with --chat-template",
                "messages",
            )
        messages = self._roles.fit(request.conversation)
        return self._template.render([self._escaped(message) for message in messages], now)

    def _escaped(self, message: Message) -> dict[str, Any]:
        fields = {"content": message.content, "name": message.name, "tool_call_id": message.tool_call_id}
        return {"role": message.role} | {
            name: self.encoding.markers.escape(text, from_model=message.role == "assistant")
            for name, text in fields.items()
            if text is not None
        }
