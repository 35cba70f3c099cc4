"""The turns of a conversation, in no API's shape."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, Literal, get_args

from killcord.values.checks import not_text, offsets, refusal
from killcord.values.errors import InvalidRequest
from killcord.values.tools import ToolCall, read_calls

Role = Literal["system", "user", "assistant", "tool"]

MAX_MESSAGES = 10_000
_TEMPLATE_SIZE = 30  # about what a template adds to each


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    tool_call_id: str | None = None
    checkpoints: tuple[int, ...] = ()  # offsets into `content` at which later prompts may differ
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def size(self) -> int:
        texts = (self.content, self.name or "", self.tool_call_id or "", self.reasoning)
        calls = sum(
            len(call.id) + len(call.name) + len(call.arguments) + _TEMPLATE_SIZE for call in self.tool_calls
        )
        return sum(map(len, texts)) + calls + _TEMPLATE_SIZE


def read_messages(messages: Sequence[Message | Mapping[str, Any]]) -> tuple[Message, ...]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequest("messages must be a list of at least one message", "messages")
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest(f"messages has {len(messages)} entries; the limit is {MAX_MESSAGES}", "messages")
    return tuple(_read(message, f"messages[{index}]") for index, message in enumerate(messages))


def _read(given: Message | Mapping[str, Any], place: str) -> Message:
    message = given if isinstance(given, Message) else _from_mapping(given, place)
    if message.role not in get_args(Role):
        raise refusal(f"{place}.role", f"must be one of {get_args(Role)}, not {reprlib.repr(message.role)}")
    for name in ("content", "name", "tool_call_id", "reasoning"):
        value = getattr(message, name)
        if (value is not None or name in ("content", "reasoning")) and (complaint := not_text(value)):
            raise refusal(f"{place}.{name}", complaint)
    offsets(message.checkpoints, len(message.content), f"{place}.checkpoints")
    for name in ("reasoning", "tool_calls"):
        if getattr(message, name) and message.role != "assistant":
            raise refusal(f"{place}.{name}", "belongs only in an assistant's message")
    if message.tool_calls == ():
        return message
    return replace(message, tool_calls=read_calls(message.tool_calls, f"{place}.tool_calls"))


def _from_mapping(given: Mapping[str, Any], place: str) -> Message:
    if not isinstance(given, Mapping):
        raise refusal(place, "must be an object with a role and a content")
    for name in ("function_call", "audio"):
        if given.get(name):
            raise refusal(f"{place}.{name}", "is not supported")
    role: Any = "system" if given.get("role") == "developer" else given.get("role")
    content: Any = given.get("content")
    hints: list[int] = []
    if content is None and role == "assistant":
        content = ""
    elif isinstance(content, list):
        texts = [_text_of(part, f"{place}.content[{index}]") for index, part in enumerate(content)]
        ends = accumulate(len(text) + 1 for text in texts)
        hints = [end - 1 for end, part in zip(ends, content, strict=True) if part.get("cache_control")]
        content = "\n".join(texts)
    if given.get("cache_control") and isinstance(content, str):
        hints.append(len(content))
    reasoning = given.get("reasoning_content") or given.get("reasoning") or ""
    calls = given.get("tool_calls") or ()
    return Message(
        role, content, given.get("name"), given.get("tool_call_id"), tuple(hints), reasoning, calls
    )


def _text_of(part: object, place: str) -> str:
    if not isinstance(part, Mapping):
        raise refusal(place, "must be an object with a type")
    kind = part.get("type")
    if kind not in ("text", "refusal"):
        raise refusal(place, f"has type {reprlib.repr(kind)}, which is not supported: only text is")
    if complaint := not_text(part.get(kind)):
        raise refusal(f"{place}.{kind}", complaint)
    return str(part[kind])


def in_order_of_calls(conversation: Sequence[Message]) -> tuple[Message, ...]:
    """Most templates write no ids, so only its place tells which call a result answers."""
    ordered: list[Message] = []
    for are_results, neighbours in groupby(conversation, lambda message: message.role == "tool"):
        run = list(neighbours)
        calls = ordered[-1].tool_calls if are_results and ordered else ()
        ranks: dict[str | None, int] = {call.id: rank for rank, call in enumerate(calls)}
        if len(ranks) == len(calls):  # ids that repeat tell nothing
            known = iter(
                sorted((m for m in run if m.tool_call_id in ranks), key=lambda m: ranks[m.tool_call_id])
            )
            run = [next(known) if message.tool_call_id in ranks else message for message in run]
        ordered += run
    return tuple(ordered)
