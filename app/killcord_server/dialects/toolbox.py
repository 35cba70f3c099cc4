"""The tools of a request, each with its place in the client's body."""

import reprlib
from collections.abc import Collection

import msgspec

from killcord import Tool, ToolChoice
from killcord_server.dialects.base import JSON, refusal
from killcord_server.dialects.options import Options


class Function(msgspec.Struct):
    name: str
    description: str = ""
    parameters: JSON | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or {}, self.strict)


class Toolbox:
    def __init__(self) -> None:
        self.choice: ToolChoice = "auto"
        self._tools: list[tuple[Tool, str, str]] = []

    def add(self, tool: Tool, place: str, schema_field: str = "parameters") -> None:
        self._tools.append((tool, place, schema_field))

    def allow(self, names: Collection[str], choice: ToolChoice) -> None:
        """The others are not shown to the model, so that it has no reason to call them."""
        allowed = set(names)
        if unknown := allowed - {tool.name for tool, _, _ in self._tools}:
            raise refusal("tool_choice", f"allows {reprlib.repr(min(unknown))}, which is not among the tools")
        self._tools = [entry for entry in self._tools if entry[0].name in allowed]
        self.choice = choice

    def put_into(self, options: Options) -> None:
        options.set("tools", [tool for tool, _, _ in self._tools], "tools")
        options.set("tool_choice", self.choice, "tool_choice")
        for index, (_, place, schema_field) in enumerate(self._tools):
            options.names[f"tools[{index}]"] = place
            options.names[f"tools[{index}].parameters"] = f"{place}.{schema_field}"
