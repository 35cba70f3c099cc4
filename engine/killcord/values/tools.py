"""Functions that a model may call, and its calls."""

import hashlib
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from killcord.values.checks import (
    MAX_VALUES,
    checked,
    json_object,
    not_json,
    not_list,
    not_text,
    refusal,
    refuse,
)

MAX_TOOLS = 512
MAX_CALLS = 1024  # in one message
MAX_SCHEMA_SIZE = 256 * 1024
LARK = "x-lark"  # the keyword that gives a string parameter a grammar
NAME_CHARACTER = r"[\w.:/-]"
NAME_PATTERN = NAME_CHARACTER + "{1,128}"


@dataclass(frozen=True, slots=True)
class Tool:
    """`parameters` is a JSON schema. A `strict` tool's arguments always fit it, or the request is refused.

    A `deferred` one may be called, but is left out of the prompt's list: a message gives its `definition`.
    """

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    deferred: bool = False

    @property
    def shown_parameters(self) -> Mapping[str, Any]:
        """Without the grammars, which are for the description to explain."""
        properties = self.parameters.get("properties")
        if not isinstance(properties, Mapping):
            return self.parameters
        shown = {
            name: {k: v for k, v in part.items() if k != LARK} if isinstance(part, Mapping) else part
            for name, part in properties.items()
        }
        return {**self.parameters, "properties": shown}

    @property
    def definition(self) -> str:
        parts = {"name": self.name, "description": self.description, "parameters": self.shown_parameters}
        return json.dumps(parts, ensure_ascii=False)

    @property
    def size(self) -> int:
        return len(self.name) + len(self.description) + len(json.dumps(self.parameters, ensure_ascii=False))


@dataclass(frozen=True, slots=True)
class UseTool:
    """As a `tool_choice`: the reply is a call of this tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | UseTool


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


def call_id(seed: str, length: int | None) -> str:
    digest = hashlib.sha256(seed.encode()).hexdigest()
    return digest[:length] if length else f"call_{digest[:24]}"


def parsed_arguments(call: ToolCall) -> dict[str, Any]:
    """What is no JSON object, such as a call that was cut short, is shown to the model as it was written."""
    try:
        too_many = sum(map(call.arguments.count, "[{,")) > MAX_VALUES  # to build while all threads wait
        arguments = None if too_many else json.loads(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict) and not not_json(arguments):
        return arguments
    return {"invalid_arguments": call.arguments}


def read_tools(given: Sequence[Tool | Mapping[str, Any]] | None) -> tuple[Tool, ...]:
    refuse("tools", given is not None and not_list(given, MAX_TOOLS))
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(given or ()):
        tool = _read_tool(entry, f"tools[{index}]")
        refuse(f"tools[{index}].name", tool.name in tools and f"is {tool.name!r}, like an earlier tool's")
        tools[tool.name] = tool
    return tuple(tools.values())


def read_tool_choice(given: object, tools: Sequence[Tool]) -> ToolChoice:
    if isinstance(given, Mapping):
        given = UseTool(_function(given, "tool_choice").get("name", ""))
    if isinstance(given, UseTool):
        known = any(tool.name == given.name for tool in tools)
        refuse("tool_choice", not known and f"names {reprlib.repr(given.name)}, which is not among the tools")
        return UseTool(str.__str__(given.name))
    if given == "required":
        refuse("tool_choice", not tools and "is 'required', but there are no tools")
        return "required"
    if given not in (None, "auto", "none"):
        raise refusal(
            "tool_choice", f"must be 'auto', 'none', 'required' or a tool, not {reprlib.repr(given)}"
        )
    return "none" if given == "none" else "auto"


def read_callable(allowed: Any, tools: Sequence[Tool], choice: ToolChoice) -> tuple[Tool, ...]:
    if allowed is not None:
        names = set(checked(allowed, tuple[str, ...], "allowed_tools"))
        unknown = min(names - {tool.name for tool in tools}, default=None)
        refuse(
            "allowed_tools",
            unknown is not None and f"allows {reprlib.repr(unknown)}, which is not among the tools",
        )
        tools = [tool for tool in tools if tool.name in names]
        is_met = choice.name in names if isinstance(choice, UseTool) else names or choice != "required"
        refuse("allowed_tools", not is_met and "leaves out what tool_choice demands")
    return () if choice == "none" else tuple(tools)


def read_calls(given: Any, place: str) -> tuple[ToolCall, ...]:
    refuse(place, not_list(given, MAX_CALLS))
    return tuple(_read_call(call, f"{place}[{index}]") for index, call in enumerate(given))


def _read_tool(given: Any, place: str) -> Tool:
    if not isinstance(given, Tool):
        function = _function(given, place)
        fields = {key: function.get(key) for key in ("description", "parameters", "strict")}
        present: Any = {key: value for key, value in fields.items() if value is not None}
        given = Tool(function.get("name", ""), **present)
    if not (isinstance(given.name, str) and re.fullmatch(NAME_PATTERN, given.name)):
        complaint = f"must be 1 to 128 letters, digits or any of _ - . : /, not {reprlib.repr(given.name)}"
        raise refusal(f"{place}.name", complaint)
    refuse(f"{place}.description", not_text(given.description))
    checked(given.strict, bool, f"{place}.strict")
    checked(given.deferred, bool, f"{place}.deferred")
    parameters = json_object(given.parameters, f"{place}.parameters", MAX_SCHEMA_SIZE)
    refuse(
        f"{place}.parameters", parameters.get("type", "object") != "object" and "must have the type 'object'"
    )
    return Tool(
        str.__str__(given.name),
        given.description,
        parameters or Tool("").parameters,
        given.strict,
        given.deferred,
    )


def _read_call(given: Any, place: str) -> ToolCall:
    if not isinstance(given, ToolCall):
        function = _function(given, place)
        arguments = function.get("arguments")
        if isinstance(arguments, Mapping):
            refuse(f"{place}.arguments", not_json(arguments))
            arguments = json.dumps(arguments, ensure_ascii=False, default=dict)
        given = ToolCall(
            given.get("id") or "", function.get("name", ""), "" if arguments is None else arguments
        )
    for name in ("id", "name", "arguments"):
        refuse(f"{place}.{name}", not_text(getattr(given, name)))
    refuse(f"{place}.name", not given.name and "is missing")
    return ToolCall(given.id, given.name, given.arguments)


def _function(given: object, place: str) -> Mapping[str, Any]:
    """OpenAI's chat API wraps it, and its other APIs do not."""
    if not isinstance(given, Mapping):
        raise refusal(place, "must be an object")
    if (kind := given.get("type")) not in (None, "function"):
        raise refusal(f"{place}.type", f"is {reprlib.repr(kind)}, which is not supported: only 'function' is")
    if not isinstance(function := given.get("function", given), Mapping):
        raise refusal(f"{place}.function", "must be an object")
    return function
