"""The tools of a request, each with its place in the client's body."""

from collections.abc import Sequence

import msgspec

from killcord import Tool, ToolChoice
from killcord_server.dialects.base import JSON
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
        self._allowed: Sequence[str] | None = None
        self._deferred: dict[str, Tool] = {}
        self._tools: list[tuple[Tool, str, str]] = []

    def add(self, tool: Tool, place: str, schema_field: str = "parameters") -> None:
        self._tools.append((tool, place, schema_field))
        if tool.deferred:
            self._deferred[tool.name] = tool

    def allow(self, names: Sequence[str], choice: ToolChoice) -> None:
        self._allowed, self.choice = names, choice

    def definition(self, name: str) -> str:
        """What to show where a tool is loaded. One that the model has seen needs only its name."""
        tool = self._deferred.pop(name, None)
        return f"This tool can now be called: {tool.definition}" if tool else name

    def put_into(self, options: Options) -> None:
        options.set("tools", [tool for tool, _, _ in self._tools], "tools")
        options.set("tool_choice", self.choice, "tool_choice")
        options.set("allowed_tools", self._allowed, "tool_choice")
        for index, (_, place, schema_field) in enumerate(self._tools):
            options.names[f"tools[{index}]"] = place
            options.names[f"tools[{index}].parameters"] = f"{place}.{schema_field}"
