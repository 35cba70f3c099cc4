"""The body of a Messages request."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from killcord import UseTool
from killcord_server.dialects.base import (
    JSON,
    Call,
    Unsupported,
    read_as,
    refusal,
    unsupported_type,
)
from killcord_server.dialects.messages.reply import MessageEncoder
from killcord_server.dialects.messages.turns import Turn, read_turns
from killcord_server.dialects.options import ChatBody, Options
from killcord_server.dialects.outputs import read_format
from killcord_server.dialects.toolbox import Function, Toolbox

_UNSUPPORTED: Unsupported = {"container": [], "mcp_servers": [[]]}


class _ThinkingConfig(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class _OutputConfig(msgspec.Struct, frozen=True):
    effort: str | None = None
    format: JSON | None = None


class _ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Tool(Function, rename={"parameters": "input_schema"}):
    parameters: JSON | None = None
    defer_loading: bool = False


class _MessagesBody(ChatBody, kw_only=True):
    messages: list[Turn]
    system: str | list[Any] = ""
    tools: list[JSON] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice("auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: JSON | None = None  # where `output_config.format` was while it was in beta
    cache_control: JSON | None = None

    spellings: ClassVar[dict[str, tuple[str, ...]]] = ChatBody.spellings | {
        "stop": ("stop_sequences", "stop")
    }


def read(data: bytes) -> Call:
    body, options = _MessagesBody.read(data, _UNSUPPORTED)
    if not body.messages:
        raise refusal("messages", "must be a list of at least one message")
    toolbox = _read_tools(body, options)
    transcript = read_turns(body.system, body.messages, toolbox)
    if body.cache_control:
        transcript.add_checkpoint()
    transcript.put_into(options, "messages")
    options.set("continue_last", body.messages[-1].role == "assistant", "messages")
    options.set_output(read_format(body.output_config.format, "output_config.format"), "output_config.format")
    options.set_output(read_format(body.output_format, "output_format"), "output_format")
    _read_thinking(body, options)
    hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
    encoder = partial(MessageEncoder, hides_thinking)
    return Call([options.chat()], body.stream, encoder, body.model, options.names)


def _read_tools(body: _MessagesBody, options: Options) -> Toolbox:
    toolbox = Toolbox()
    for index, tool in enumerate(body.tools):
        place = f"tools[{index}]"
        if tool.get("type") not in (None, "custom"):
            raise unsupported_type(place, tool["type"])
        given = read_as(tool, _Tool, place)
        toolbox.add(replace(given.tool(), deferred=given.defer_loading), place, "input_schema")
    choice = body.tool_choice
    if choice.type != "tool":
        toolbox.choice = "required" if choice.type == "any" else choice.type
    elif choice.name is None:
        raise refusal("tool_choice.name", "is missing")
    else:
        toolbox.choice = UseTool(choice.name)
    toolbox.put_into(options)
    is_parallel = not choice.disable_parallel_tool_use
    options.set("parallel_tool_calls", is_parallel, "tool_choice.disable_parallel_tool_use")
    return toolbox


def _read_thinking(body: _MessagesBody, options: Options) -> None:
    options.set("reasoning_effort", body.output_config.effort, "output_config.effort")
    if body.thinking:
        options.set("reasoning", body.thinking.type != "disabled", "thinking")
        options.set("reasoning_budget", body.thinking.budget_tokens, "thinking.budget_tokens")
    elif "reasoning" not in options.values:
        # In this API a client that did not ask for thinking expects its answer in the first block.
        options.set("reasoning", False, "thinking")
