"""The Responses API has several kinds of tool. A model sees each as a plain function."""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from killcord import Tool, UseTool
from killcord_server.dialects.base import JSON, decode_object, read_as, unsupported_type
from killcord_server.dialects.toolbox import Function, Toolbox

# OpenAI's own servers run these. Agents offer them unasked, so they are left out and not refused.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search")


class Named(msgspec.Struct):
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


class _Grammar(msgspec.Struct, frozen=True):
    syntax: str = ""
    definition: str = ""


class _Custom(msgspec.Struct):
    name: str
    description: str = ""
    format: _Grammar = _Grammar()

    def tool(self) -> Tool:
        text, description = {"type": "string"}, self.description
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.definition:
            text["x-lark"] = self.format.definition
            description += f"\n\nThe input follows this grammar:\n{self.format.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(self.name, description, schema | {"additionalProperties": False}, len(text) > 1)


class _Namespace(msgspec.Struct):
    name: str
    tools: list[JSON]
    description: str = ""


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[JSON]


@dataclass(frozen=True, slots=True)
class Declared:
    """What the client knows a function as."""

    named: Named
    is_custom: bool = False


class Tools(Toolbox):
    def __init__(self) -> None:
        super().__init__()
        self._declared: dict[str, Declared] = {}

    def declared(self, function_name: str) -> Declared:
        return self._declared.get(function_name) or Declared(Named(function_name))

    def read(
        self,
        tools: list[JSON],
        list_place: str,
        namespace: _Namespace | None = None,
        *,
        deferred: bool = False,
    ) -> list[str]:
        """Returns the names of the functions."""
        names = []
        for index, given in enumerate(tools):
            kind, place = given.get("type"), f"{list_place}[{index}]"
            if kind == "namespace" and not namespace:
                inner = read_as(given, _Namespace, place)
                names += self.read(inner.tools, f"{place}.tools", inner, deferred=deferred)
            elif kind in ("function", "custom"):
                is_custom = kind == "custom"
                tool = (
                    read_as(given, _Custom, place) if is_custom else read_as(given, Function, place)
                ).tool()
                named = Named(tool.name, namespace.name if namespace else None)
                if namespace and index == 0:  # once is enough for the model
                    tool = replace(tool, description=f"{namespace.description}\n\n{tool.description}".strip())
                names.append(named.function_name)
                self._declared[named.function_name] = Declared(named, is_custom)
                self.add(
                    replace(tool, name=named.function_name, deferred=deferred),
                    place,
                    "format" if is_custom else "parameters",
                )
            elif not _is_hosted(given):
                raise unsupported_type(place, kind)
        return names

    def choose(self, choice: Literal["auto", "none", "required"] | JSON) -> None:
        if isinstance(choice, str):
            self.choice = choice
        elif choice.get("type") == "allowed_tools":
            allowed = read_as(choice, _Allowed, "tool_choice")
            offered = ((index, tool) for index, tool in enumerate(allowed.tools) if not _is_hosted(tool))
            self.allow(
                [_chosen(tool, f"tool_choice.tools[{index}]") for index, tool in offered], allowed.mode
            )
        else:
            self.choice = UseTool(_chosen(choice, "tool_choice"))


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """A model that is not held to the schema may write something else. The tool then gets that."""
    try:
        text = decode_object(arguments).get("input")
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments


def _is_hosted(tool: JSON) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)


def _chosen(choice: JSON, place: str) -> str:
    if choice.get("type") not in ("function", "custom"):
        raise unsupported_type(place, choice.get("type"))
    return read_as(choice, Named, place).function_name
