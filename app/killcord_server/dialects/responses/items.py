"""The instructions and the input of a Responses request."""

from typing import Any, Literal

import msgspec

from killcord import ToolCall
from killcord_server.dialects.base import JSON, read_as, unsupported_type
from killcord_server.dialects.responses.tools import Named, Tools, custom_arguments
from killcord_server.dialects.transcript import Transcript, unseal


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[JSON]


class _Text(msgspec.Struct):
    text: str


class _Refusal(msgspec.Struct):
    text: str = msgspec.field(name="refusal")


class _Reasoning(msgspec.Struct):
    content: list[_Text] = []
    summary: list[_Text] = []
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        whole = "\n".join(part.text for part in self.content) or unseal(self.encrypted_content)
        return whole or "\n".join(part.text for part in self.summary)


class _FunctionCall(Named, kw_only=True):
    call_id: str
    arguments: str

    def call(self) -> ToolCall:
        return ToolCall(self.call_id, self.function_name, self.arguments)


class _CustomCall(Named, kw_only=True):
    call_id: str
    input: str

    def call(self) -> ToolCall:
        return ToolCall(self.call_id, self.function_name, custom_arguments(self.input))


class _Output(msgspec.Struct):
    call_id: str
    output: str | list[JSON]


class _MoreTools(msgspec.Struct):
    tools: list[JSON]


def read_items(instructions: str | None, items: str | list[JSON], tools: Tools) -> Transcript:
    transcript = Transcript()
    if instructions:
        transcript.speak("system", "instructions")
        transcript.add_text(instructions)
    if isinstance(items, str):
        transcript.speak("user", "input")
        transcript.add_text(items)
    else:
        for index, item in enumerate(items):
            _read_item(item, f"input[{index}]", transcript, tools)
    return transcript


def _read_item(item: JSON, place: str, transcript: Transcript, tools: Tools) -> None:
    match kind := item.get("type") or "message":
        case "message":
            message = read_as(item, _Message, place)
            transcript.speak("system" if message.role == "developer" else message.role, place)
            _read_content(message.content, f"{place}.content", transcript)
        case "reasoning":
            if text := read_as(item, _Reasoning, place).text:
                transcript.speak("assistant", place)
                transcript.add_reasoning(text)
        case "function_call" | "custom_tool_call":
            shape: Any = _FunctionCall if kind == "function_call" else _CustomCall
            # A client sends back all that it got, also a call that was cut short and never run.
            if item.get("status") != "incomplete":
                transcript.speak("assistant", place)
                transcript.add_call(read_as(item, shape, place).call(), place)
        case "function_call_output" | "custom_tool_call_output":
            result = read_as(item, _Output, place)
            transcript.answer(result.call_id, place)
            _read_content(result.output, f"{place}.output", transcript)
        case "additional_tools":
            # In the list at the top they would change the whole prompt.
            deferred = transcript.has_begun
            for name in tools.read(
                read_as(item, _MoreTools, place).tools, f"{place}.tools", deferred=deferred
            ):
                if deferred:
                    transcript.speak("system", place)
                    transcript.add_text(tools.definition(name))
        case _:
            raise unsupported_type(place, kind)


def _read_content(content: str | list[JSON], content_place: str, transcript: Transcript) -> None:
    if isinstance(content, str):
        transcript.add_text(content)
        return
    for index, part in enumerate(content):
        kind, place = part.get("type"), f"{content_place}[{index}]"
        if kind in ("input_text", "output_text", "text"):
            transcript.add_text(read_as(part, _Text, place).text)
        elif kind == "refusal":
            transcript.add_text(read_as(part, _Refusal, place).text)
        else:
            raise unsupported_type(place, kind)
        if part.get("prompt_cache_breakpoint") or part.get("cache_control"):
            transcript.add_checkpoint()
