"""POST /v1/chat/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from killcord import Choice, Event, Logprob, Reasoning, Text, ToolArguments, ToolCallStarted, UseTool
from killcord_server.dialects import openai
from killcord_server.dialects.base import (
    JSON,
    Call,
    Stamp,
    Unsupported,
    read_as,
    refusal,
    unsupported_type,
)
from killcord_server.dialects.options import ChatBody
from killcord_server.dialects.toolbox import Function, Toolbox

_UNSUPPORTED: Unsupported = {
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "verbosity": ["medium"],
    "store": [False],
    "moderation": [],
}


class _ChatCompletionsBody(ChatBody, kw_only=True):
    messages: list[Any]
    n: int = 1
    stream_options: openai.StreamOptions = openai.StreamOptions()
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[JSON] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | JSON = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    spellings: ClassVar[dict[str, tuple[str, ...]]] = ChatBody.spellings | {
        "continue_last": ("continue_final_message",),
        **{name: (name,) for name in ("messages", "n", "parallel_tool_calls")},
    }


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[JSON]


def read(data: bytes) -> Call:
    body, options = _ChatCompletionsBody.read(data, _UNSUPPORTED)
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "needs logprobs to be true")
    if body.add_generation_prompt == body.continue_final_message:
        raise refusal("add_generation_prompt", "must be the opposite of continue_final_message, or left out")
    options.set("logprobs", body.top_logprobs if body.logprobs else None, "top_logprobs")
    options.set_effort(body.reasoning_effort, "reasoning_effort")
    _read_tools(body).put_into(options)
    return Call([options.chat()], body.stream, partial(_ChatEncoder, body), body.model, options.names)


def _read_tools(body: _ChatCompletionsBody) -> Toolbox:
    toolbox = Toolbox()
    for index, tool in enumerate(body.tools):
        toolbox.add(_function(tool, f"tools[{index}]").tool(), f"tools[{index}].function")
    if isinstance(body.tool_choice, str):
        toolbox.choice = body.tool_choice
    elif body.tool_choice.get("type") == "allowed_tools":
        place = "tool_choice.allowed_tools"
        allowed = read_as(body.tool_choice.get("allowed_tools"), _AllowedTools, place)
        names = [_function(tool, f"{place}.tools[{index}]").name for index, tool in enumerate(allowed.tools)]
        toolbox.allow(names, allowed.mode)
    else:
        toolbox.choice = UseTool(_function(body.tool_choice, "tool_choice").name)
    return toolbox


def _function(tool: JSON, place: str) -> Function:
    if tool.get("type", "function") != "function":
        raise unsupported_type(place, tool["type"])
    return read_as(tool.get("function"), Function, f"{place}.function")


class _ChatEncoder(openai.CompletionEncoder):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, body: _ChatCompletionsBody, stamp: Stamp) -> None:
        super().__init__(body.n, body.stream_options, body.logprobs, stamp)
        self._unopened = range(body.n)

    def _openings(self) -> list[JSON]:
        """All at once and in order, since the SDK's accumulator cannot take choice 1 before choice 0."""
        indices, self._unopened = self._unopened, range(0)
        return [
            self._choice(index, {"delta": {"role": "assistant", "content": ""}}, None) for index in indices
        ]

    def _delta(self, event: Event) -> JSON | None:
        match event:
            case Text():
                return {"delta": {"content": event.text}}
            case Reasoning():
                return {"delta": {"reasoning_content": event.text}}
            case ToolCallStarted():
                return {"delta": {"tool_calls": [{"index": event.index} | _call(event.id, event.name, "")]}}
            case ToolArguments():
                more = {"index": event.index, "function": {"arguments": event.text}}
                return {"delta": {"tool_calls": [more]}}
        return None

    def _empty_delta(self) -> JSON:
        return {"delta": {}}

    def _whole(self, choice: Choice) -> JSON:
        message: JSON = {"role": "assistant", "content": choice.text, "refusal": None}
        if reasoning := choice.reasoning:
            message["reasoning_content"] = reasoning
        if calls := [_call(call.id, call.name, call.arguments) for call in choice.tool_calls]:
            message |= {"content": choice.text or None, "tool_calls": calls}
        return {"message": message}

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> JSON:
        return {"content": openai.logprob_entries(logprobs), "refusal": None}


def _call(call_id: str, name: str, arguments: str) -> JSON:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
