"""The body of a Responses request."""

from functools import partial
from typing import ClassVar, Literal

import msgspec

from killcord import ChatRequest
from killcord_server.dialects.base import JSON, Call, Unsupported, read_as
from killcord_server.dialects.options import ChatBody
from killcord_server.dialects.outputs import read_format
from killcord_server.dialects.responses.items import read_items
from killcord_server.dialects.responses.reply import ResponseEncoder
from killcord_server.dialects.responses.tools import Tools

_UNSUPPORTED: Unsupported = {
    "previous_response_id": [],
    "conversation": [],
    "prompt": [],
    "store": [False],
    "background": [False],
    "truncation": ["disabled"],
    "context_management": [[]],
    "moderation": [],
}


class _ReasoningConfig(msgspec.Struct):
    effort: str | None = None


class _ResponsesBody(ChatBody, kw_only=True):
    input: str | list[JSON]
    instructions: str | None = None
    tools: list[JSON] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | JSON = "auto"
    parallel_tool_calls: bool = True
    reasoning: JSON = msgspec.field(default_factory=dict)
    text: JSON = msgspec.field(default_factory=dict)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: int = 0
    metadata: JSON = msgspec.field(default_factory=dict)

    spellings: ClassVar[dict[str, tuple[str, ...]]] = ChatBody.spellings | {
        "max_tokens": ("max_output_tokens", *ChatBody.spellings["max_tokens"]),
        "parallel_tool_calls": ("parallel_tool_calls",),
    }


def read(data: bytes) -> Call:
    body, options = _ResponsesBody.read(data, _UNSUPPORTED)
    tools = Tools()
    tools.read(body.tools, "tools")
    read_items(body.instructions, body.input, tools).put_into(options, "input")
    tools.choose(body.tool_choice)
    tools.put_into(options)
    options.set_effort(read_as(body.reasoning, _ReasoningConfig, "reasoning").effort, "reasoning.effort")
    options.set_output(read_format(body.text.get("format"), "text.format"), "text.format")
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        options.set("logprobs", body.top_logprobs, "top_logprobs")
    request = options.chat()
    seals_reasoning = "reasoning.encrypted_content" in body.include
    encoder = partial(ResponseEncoder, _echo(body, request), tools, seals_reasoning)
    return Call([request], body.stream, encoder, body.model, options.names)


def _echo(body: _ResponsesBody, request: ChatRequest) -> JSON:
    """What a response repeats of its request."""
    repeated = ("instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "metadata")
    return {name: getattr(body, name) for name in repeated} | {
        "text": {"format": {"type": "text"}} | body.text,
        "max_output_tokens": request.max_tokens,
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }
