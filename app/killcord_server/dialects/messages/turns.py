"""The system prompt and the messages of a Messages request."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from killcord import ToolCall
from killcord_server.dialects.base import JSON, read_as, refusal, unsupported_type
from killcord_server.dialects.toolbox import Toolbox
from killcord_server.dialects.transcript import Speaker, Transcript, unseal

# Claude Code opens its system prompt with this. Its values change, which would spoil the whole cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ONLY_FROM = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Turn(msgspec.Struct):
    role: Speaker
    content: str | list[Any] = ""


class _Block(msgspec.Struct):
    type: str
    cache_control: JSON | None = None


class _TextBlock(msgspec.Struct):
    text: str


class _Thinking(msgspec.Struct):
    thinking: str = ""
    signature: str = ""


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: JSON


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _ToolReference(msgspec.Struct):
    tool_name: str


def read_turns(system: str | list[Any], turns: Sequence[Turn], toolbox: Toolbox) -> Transcript:
    transcript = Transcript()
    for kind, block, place in _blocks(system, "system", transcript):
        if kind != "text":
            raise unsupported_type(place, kind)
        if text := _BILLING_LINE.sub("", read_as(block, _TextBlock, place).text):
            transcript.speak("system", "system")
            transcript.add_text(text)
    for index, turn in enumerate(turns):
        _read_turn(turn, f"messages[{index}]", transcript, toolbox)
    return transcript


def _read_turn(turn: Turn, turn_place: str, transcript: Transcript, toolbox: Toolbox) -> None:
    for kind, block, place in _blocks(turn.content, f"{turn_place}.content", transcript):
        if _ONLY_FROM.get(kind, turn.role) != turn.role:
            raise refusal(place, f"is a {kind} block, which only the {_ONLY_FROM[kind]} can have")
        if kind == "tool_result":
            _read_result(read_as(block, _ToolResult, place), place, transcript, toolbox)
            continue
        transcript.speak(turn.role, turn_place)
        if kind == "text":
            transcript.add_text(read_as(block, _TextBlock, place).text)
        elif kind == "thinking":
            thought = read_as(block, _Thinking, place)
            transcript.add_reasoning(thought.thinking or unseal(thought.signature))
        elif kind == "tool_use":
            use = read_as(block, _ToolUse, place)
            transcript.add_call(ToolCall(use.id, use.name, msgspec.json.encode(use.input).decode()), place)
        elif kind != "redacted_thinking":  # only its maker can read that
            raise unsupported_type(place, kind)


def _read_result(result: _ToolResult, result_place: str, transcript: Transcript, toolbox: Toolbox) -> None:
    transcript.answer(result.tool_use_id, result_place)
    if result.is_error:
        transcript.add_text("Error:")  # templates have no other place for it
    for kind, block, place in _blocks(result.content, f"{result_place}.content", transcript):
        if kind == "text":
            transcript.add_text(read_as(block, _TextBlock, place).text)
        elif kind == "tool_reference":
            transcript.add_text(toolbox.definition(read_as(block, _ToolReference, place).tool_name))
        else:
            raise unsupported_type(place, kind)


def _blocks(content: str | list[Any], place: str, transcript: Transcript) -> Iterator[tuple[str, JSON, str]]:
    """Each block's type, fields and place. Its cache hint is noted once the caller has added the block."""
    if isinstance(content, str) or not content:
        yield "text", {"text": content or ""}, place
        return
    for index, block in enumerate(content):
        head = read_as(block, _Block, f"{place}[{index}]")
        yield head.type, block, f"{place}[{index}]"
        if head.cache_control:
            transcript.add_checkpoint()
