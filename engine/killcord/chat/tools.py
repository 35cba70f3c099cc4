"""Functions that a model may call, and its calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Tool:
    """`parameters` is a JSON schema. A `strict` tool's arguments always fit it, or the request is refused."""

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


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
