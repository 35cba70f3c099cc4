"""A request -> its prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

import numpy as np

from killcord.backend.protocol import Embedding, Tokenizer
from killcord.grammar.constraints import Constraint
from killcord.parsing.formats import MARKER
from killcord.parsing.parser import ReplyShape
from killcord.parsing.syntax import Syntax
from killcord.prompting.chats import Chats
from killcord.prompting.encoding import Encoding
from killcord.prompting.learning import Learnt, learn
from killcord.prompting.rendering import Renderer
from killcord.prompting.stretches import STRETCH, stretches
from killcord.values.chat_template import ChatTemplate
from killcord.values.errors import InvalidRequest, PromptTooLong
from killcord.values.requests import ChatRequest, CompletionRequest, EmbeddingRequest, Request
from killcord.values.sequence import NO_TOKENS, Prompt, Tokens

_CHARACTERS_PER_TOKEN = 64  # more than any real text has, so a longer one is refused unread


class ReasoningLimit(NamedTuple):
    budget: int
    closing: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request, made ready for one model."""

    prompt: Prompt
    constraint: Constraint | None = None
    reasoning_limit: ReasoningLimit | None = None
    expected: ReplyShape | None = None  # None if all of the reply is its answer
    spellings: Mapping[int, bytes] = field(default_factory=dict)  # of invisible tokens that count as text
    prediction: Tokens = field(default_factory=lambda: NO_TOKENS)


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, embedding: Embedding | None = None
    ) -> None:
        renderer, self.learnt = None, Learnt()
        if template:
            renderer = Renderer(ChatTemplate(template, tokenizer.bos_text, tokenizer.eos_text))
            ends = [marker.text for marker in tokenizer.markers if marker.token in tokenizer.end_tokens]
            self.learnt = learn(renderer, template, [tokenizer.eos_text, *ends])
        usual = self.learnt.format
        formats = [usual, *(replace(usual, thinking=other) for other in self.learnt.other_thinking)]
        written = "\n".join(format_.written for format_ in formats)
        self.encoding = Encoding(tokenizer, (template or "") + written)
        markers = [
            marker for marker in tokenizer.markers if len(marker.text.strip()) > 2 and marker.text in written
        ]
        hidden = [m for m in markers if not m.visible and m.token not in tokenizer.end_tokens]
        self._spellings = {marker.token: marker.text.encode() for marker in hidden}
        self.reply_markers = self._spellings.keys()  # invisible tokens that a reply spells out
        self._tokenizer = tokenizer
        self._embedding = embedding
        self._chats: Chats | None = None
        if renderer:
            # Vocabularies also have added tokens that are plain text, such as a code fence.
            tokens = [marker.text for marker in markers if MARKER.search(marker.text)]
            syntaxes = [Syntax(format_, tokens, [marker.text for marker in hidden]) for format_ in formats]
            self._chats = Chats(renderer, syntaxes, self.learnt.reasons, self.encoding.markers)

    def prepare(self, request: Request, ctx: int, now: datetime) -> Prepared:
        prompt, expected = self._prompt(request, ctx, now)
        limit = None
        if expected and isinstance(request, ChatRequest):
            constraint = Constraint.of_chat(expected, request)
            limit = self._limit(request, expected)
            expected = None if expected.is_plain else expected
        else:
            constraint = Constraint(request.output) if request.output else None
        spellings = self._spellings if constraint or expected else {}
        return Prepared(prompt, constraint, limit, expected, spellings)

    def prediction(self, text: str, ctx: int) -> Tokens:
        """It is plain text. What no reply could reach is left out."""
        ids: list[int] = []
        for _, more in stretches(self._tokenizer, text, "marker"):
            ids += more
            if len(ids) >= 2 * ctx:
                break
        return np.array(ids, np.int32)

    def prepare_input(self, request: Request, index: int, ctx: int, now: datetime) -> Prepared:
        """As `prepare`, for one of a group that the model is to run."""
        if isinstance(request, EmbeddingRequest):
            return Prepared(self._embedding_input(request, f"input[{index}]", ctx))
        if self._embedding:
            raise InvalidRequest("this is an embedding model, and cannot generate text", "model")
        return self.prepare(request, ctx, now)

    def _embedding_input(self, request: EmbeddingRequest, place: str, ctx: int) -> Prompt:
        if self._embedding is None:
            raise InvalidRequest(
                "this model generates text, and has no pooling to make embeddings with", "model"
            )
        if not request.prompt:
            raise InvalidRequest(f"{place} is empty", place)

        def too_long(count: str) -> PromptTooLong:
            return PromptTooLong(f"{place} has {count} tokens, but the model reads at most {ctx}", place)

        def check(count: int) -> None:
            if count > ctx:
                raise too_long(f"more than {count}")

        encoding = self.encoding
        if isinstance(request.prompt, str):
            layout = encoding.encode(encoding.markers.escape(request.prompt), check, add_bos=False)
            ids = [*self._embedding.before, *layout.ids, *self._embedding.after]
        else:
            ids = encoding.checked(request.prompt, place)
        if len(ids) > ctx:
            raise too_long(str(len(ids)))
        return Prompt.raw(np.array(ids, np.int32))

    def _limit(self, request: ChatRequest, expected: ReplyShape) -> ReasoningLimit | None:
        thinking = expected.syntax.format.thinking
        # A model that opens its reasoning although it was told not to has it closed at once.
        budget = 0 if request.wants_reasoning is False else request.reasoning_budget
        if budget is None or not thinking:
            return None
        closing = self.encoding.encode(thinking.close, lambda _: None, add_bos=False, after="text").ids
        return ReasoningLimit(budget, tuple(closing))

    def _prompt(self, request: Request, ctx: int, now: datetime) -> tuple[Prompt, ReplyShape | None]:
        field = "messages" if isinstance(request, ChatRequest) else "prompt"

        def too_long(count: str) -> PromptTooLong:
            return PromptTooLong(
                f"the prompt has {count} tokens, but the maximum context length is {ctx} tokens, "
                "of which the reply needs at least one",
                field,
            )

        def check(count: int) -> None:
            # Counting goes on well past the limit, so that the error usually has the exact size.
            if count > 4 * ctx + STRETCH:
                raise too_long(f"more than {count}")

        def tokens(ids: Sequence[int]) -> Tokens:
            if not ids:
                raise InvalidRequest("the prompt is empty, and the model has no start token", field)
            if len(ids) >= ctx:
                raise too_long(str(len(ids)))
            return np.asarray(ids, np.int32)

        self.encoding.checked([max(request.logit_bias, default=0)], "logit_bias")
        if request.size > _CHARACTERS_PER_TOKEN * (ctx + STRETCH):
            raise too_long(f"more than {request.size // _CHARACTERS_PER_TOKEN}")
        if isinstance(request, ChatRequest):
            chats = self._require_chats()
            chat = chats.write(request, now)
            layout = self.encoding.encode(chat.text, check)
            prompt = layout.conversation(
                tokens(layout.ids), chat.history, chats.turns.landmarks, chat.reply_length
            )
            return prompt, chat.expected
        assert isinstance(request, CompletionRequest)
        if isinstance(request.prompt, str):
            layout = self.encoding.encode(request.prompt, check)
            return Prompt.raw(tokens(layout.ids), [layout.token_at(at) for at in request.checkpoints]), None
        return Prompt.raw(tokens(self.encoding.checked(request.prompt, field)), request.checkpoints), None

    def render(self, request: ChatRequest, now: datetime) -> str:
        """The template's output, in which what the messages say is escaped."""
        return self._require_chats().write(request, now).text

    def _require_chats(self) -> Chats:
        if self._chats is None:
            raise InvalidRequest(
                "this model has no chat template: ask for a completion, or give one with --chat-template",
                "messages",
            )
        return self._chats
