"""What a request insists on -> a grammar for the whole reply or for one call, as the parser reads it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from killcord.grammar.argument_rules import ArgumentRules
from killcord.grammar.call_rules import Arguments, CallRules
from killcord.grammar.lark import NEWLINES, Rules, Unenforceable, either, literal, regex
from killcord.parsing.formats import Format
from killcord.parsing.schemas import Schema, members, outline, without
from killcord.values.errors import InvalidRequest
from killcord.values.outputs import JsonObject, JsonSchema, OneOf, Output, Regex
from killcord.values.requests import ChatRequest
from killcord.values.tools import LARK, Tool, UseTool

if TYPE_CHECKING:  # The grammars' process starts quicker without it.
    from killcord.parsing.parser import ReplyShape, Start

_OFTEN_UNSUPPORTED = frozenset({"pattern", "format", "$schema", LARK})
# For a tool that is not strict, the most exact first.
RELAXATIONS: tuple[Callable[[Schema], Schema], ...] = (
    dict,
    lambda schema: without(schema, _OFTEN_UNSUPPORTED),
    outline,
    lambda _: {"type": "object"},
)
_OUTPUT_PLACES = {JsonSchema: "output.schema", Regex: "output.pattern", OneOf: "output.choices"}


@dataclass(frozen=True, slots=True)
class Constraint:
    """All that a grammar depends on. A completion has no `format`."""

    output: Output | None
    format: Format | None = None
    start: "Start" = "answer"
    tools: tuple[Tool, ...] = ()
    allowed: tuple[str, ...] = ()  # the names of the tools that may be called
    must_call: bool = False
    parallel: bool = True

    @classmethod
    def of_chat(cls, expected: "ReplyShape", request: ChatRequest) -> "Constraint | None":
        format_, choice, output = expected.syntax.format, request.tool_choice, request.output
        if not expected.tools:
            return cls(output, format_, expected.start) if output else None
        tools = tuple(Tool(tool.name, "", tool.parameters, tool.strict) for tool in request.functions)
        if isinstance(choice, UseTool):
            return cls(output, format_, expected.start, tools, (choice.name,), True, False)
        if choice == "required" or output:
            must_call = choice == "required"
            return cls(
                output, format_, expected.start, tools, tuple(expected.tools), must_call, expected.parallel
            )
        return cls(None, format_, tools=tools, allowed=tuple(expected.tools))

    @property
    def waits_for_a_call(self) -> bool:
        """Its grammar is then of one call, and all else in the reply is free."""
        return not (self.must_call or self.output)

    @property
    def can_be_refused(self) -> bool:
        return not self.waits_for_a_call or any(tool.strict for tool in self.tools)

    @property
    def relaxations(self) -> range:
        """Those that give different grammars."""
        return range(1 if all(tool.strict for tool in self.tools) else len(RELAXATIONS))

    @property
    def place(self) -> str:
        """Of what is to blame if the grammar as a whole is too much."""
        strict = [f"tools[{index}].parameters" for index, tool in enumerate(self.tools) if tool.strict]
        places = [*strict, *([_OUTPUT_PLACES.get(type(self.output), "output")] if self.output else [])]
        return places[0] if len(places) == 1 else "tools"


def write_grammar(constraint: Constraint, relaxation: int = 0) -> str:
    """In llguidance's Lark, with markers as plain text. What this costs has no bound."""
    rules, format_, output = Rules("reply"), constraint.format, constraint.output
    answer = _output(rules, output) if output else ""
    if format_ is None:
        return f"start: {answer}\n{rules}"
    arguments, definitions = _arguments(constraint, format_, relaxation)
    calls = CallRules(rules, format_, arguments, constraint.parallel)
    if constraint.waits_for_a_call:
        return f"start: {calls.begun()}\n{rules}{definitions}"

    is_answering = constraint.start == "answer"
    options = [calls.at_once("" if is_answering else format_.lead)] if arguments else []
    if not constraint.must_call:
        options.append(f"{literal('' if is_answering else format_.answer)} {answer}")
    start = rules.rule(either(options))
    if (thinking := format_.thinking) and constraint.start in ("undecided", "opened", "reasoning"):
        closed = f"{rules.text_through(literal(thinking.close.strip()))} {NEWLINES}? {start}"
        thought = either([closed, *(calls.in_reasoning() if arguments else ())])
        opening = either([literal(thinking.open.rstrip()), literal(thinking.open.strip())])
        start = f"{opening} {thought} | {start}" if constraint.start == "undecided" else thought
    return f"start: {start}\n{rules}{definitions}"


def _arguments(constraint: Constraint, format_: Format, relaxation: int) -> tuple[dict[str, Arguments], str]:
    """The rule for the arguments of each tool that may be called, and their definitions."""
    names: dict[str, Arguments] = {}
    definitions: list[str] = []
    for index, tool in enumerate(constraint.tools):
        wanted = tool.name in constraint.allowed
        if not (wanted or tool.strict):
            continue
        try:
            name, text = _tool_rules(tool, f"tool_{index}", format_, relaxation)
        except Unenforceable as error:
            place = f"tools[{index}].parameters"
            raise InvalidRequest(f"{place} is strict, but cannot be enforced: {error}", place) from None
        if wanted:
            _, required, left = members(tool.parameters, tool.parameters)
            names[tool.name] = Arguments(name, not (required or left))
            definitions.append(text)
    return names, "".join(definitions)


def _tool_rules(tool: Tool, prefix: str, format_: Format, relaxation: int) -> tuple[str, str]:
    def attempt(schema: Schema) -> tuple[str, str]:
        rules = Rules(prefix, lenient=not tool.strict)
        name = rules.rule(ArgumentRules(rules, format_.arguments, schema).arguments())
        rules.check(name or '""')
        return name, str(rules)

    if tool.strict:
        return attempt(tool.parameters)
    for relax in RELAXATIONS[relaxation:-1]:
        with suppress(Unenforceable):
            return attempt(relax(tool.parameters))
    return attempt(RELAXATIONS[-1](tool.parameters))


def _output(rules: Rules, output: Output) -> str:
    if isinstance(output, JsonObject):
        return rules.json({"type": "object"})
    try:
        if isinstance(output, JsonSchema):
            rule = rules.json(output.schema)
        elif isinstance(output, Regex):
            rule = rules.terminal(regex(output.pattern))
        else:
            rule = rules.terminal(either(list(map(literal, output.choices))) or '""')
        rules.check(rule)
    except Unenforceable as error:
        place = _OUTPUT_PLACES[type(output)]
        raise InvalidRequest(f"{place} cannot be enforced: {error}", place) from None
    return rule
