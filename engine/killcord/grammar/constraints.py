"""What a request insists on -> a grammar for the whole reply, in the format that the parser reads."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from killcord.grammar.argument_rules import ArgumentRules
from killcord.grammar.lark import ANY_TEXT, Rules, Unenforceable, either, literal, regex
from killcord.parsing.formats import Format
from killcord.parsing.parser import ReplyShape, Start
from killcord.parsing.scanning import GAP, between_gaps
from killcord.parsing.schemas import Schema, outline, without
from killcord.values.errors import InvalidRequest
from killcord.values.outputs import JsonObject, JsonSchema, OneOf, Output, Regex
from killcord.values.tools import Tool, ToolChoice, UseTool

_OFTEN_UNSUPPORTED = frozenset({"pattern", "format", "$schema"})
# For a tool that is not strict, the most exact first.
_RELAXATIONS: tuple[Callable[[Schema], Schema], ...] = (
    dict,
    lambda schema: without(schema, _OFTEN_UNSUPPORTED),
    outline,
    lambda _: {"type": "object"},
)
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|.')
_OUTPUT_PLACES = {JsonSchema: "output.schema", Regex: "output.pattern", OneOf: "output.choices"}


@dataclass(frozen=True, slots=True)
class Constraint:
    """All that a grammar depends on. A completion has no `format`."""

    output: Output | None
    format: Format | None = None
    start: Start = "answer"
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = "auto"
    parallel: bool = True

    @classmethod
    def of_chat(cls, expected: ReplyShape, output: Output | None, choice: ToolChoice) -> "Constraint | None":
        tools = tuple(Tool(tool.name, "", tool.parameters, tool.strict) for tool in expected.tools.values())
        whole = cls(output, expected.syntax.format, expected.start, tools, choice, expected.parallel)
        return whole if whole.must_call or output or any(tool.strict for tool in tools) else None

    @property
    def must_call(self) -> bool:
        return self.choice == "required" or isinstance(self.choice, UseTool)

    @property
    def relaxations(self) -> range:
        """Those that give different grammars."""
        return range(1 if all(tool.strict for tool in self.tools) else len(_RELAXATIONS))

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
    calls = _Calls(
        rules, format_, arguments, constraint.parallel and not isinstance(constraint.choice, UseTool)
    )
    if not (constraint.must_call or output):
        # Reasoning needs no rule of its own here: it is free text too.
        start = either([ANY_TEXT, *calls.after_text()])
    else:
        options = [calls.at_once()] if arguments else []
        if not constraint.must_call:
            options.append(f"{literal('' if constraint.start == 'answer' else format_.answer)} {answer}")
        start = rules.rule(either(options))
        if format_.thinking and constraint.start in ("undecided", "opened", "reasoning"):
            opening, closing = (
                literal(text.strip()) for text in (format_.thinking.open, format_.thinking.close)
            )
            thought = either([f'{rules.text_through(closing)} "\\n"? "\\n"? {start}', *calls.after_text()])
            start = f"{opening} {thought} | {start}" if constraint.start == "undecided" else thought
    return f"start: {start}\n{rules}{definitions}"


def _arguments(constraint: Constraint, format_: Format, relaxation: int) -> tuple[dict[str, str], str]:
    """The rule for the arguments of each tool that may be called, and their definitions."""
    names: dict[str, str] = {}
    definitions: list[str] = []
    for index, tool in enumerate(constraint.tools):
        wanted = not isinstance(constraint.choice, UseTool) or constraint.choice.name == tool.name
        if not (wanted or tool.strict):
            continue
        try:
            name, text = _tool_rules(tool, f"tool_{index}", format_, relaxation)
        except Unenforceable as error:
            place = f"tools[{index}].parameters"
            raise InvalidRequest(f"{place} is strict, but cannot be enforced: {error}", place) from None
        if wanted:
            names[tool.name] = name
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
    for relax in _RELAXATIONS[relaxation:-1]:
        with suppress(Unenforceable):
            return attempt(relax(tool.parameters))
    return attempt(_RELAXATIONS[-1](tool.parameters))


class _Calls:
    """The rules for one or more calls.

    llguidance's lexer is greedy and never backs up, so a head is one literal with all that precedes it.
    """

    def __init__(self, rules: Rules, format_: Format, arguments: Mapping[str, str], parallel: bool) -> None:
        self._rules = rules
        self._format = format_
        self._arguments = arguments
        self._rest = literal(format_.tails[0])
        if parallel and arguments and format_.between is not None:
            call = self._call([format_.between + head for head in self._usual_heads()])
            self._rest += f" ({call} {self._rest})*"
        self._rest = rules.rule(f"{self._rest} {literal(format_.after)}")

    def at_once(self) -> str:
        return f"{self._call([self._format.before + head for head in self._usual_heads()])} {self._rest}"

    def after_text(self) -> list[str]:
        """A rule for each way in which the parser would see a call begin."""
        format_, through = self._format, self._rules.text_through
        heads = [format_.before + head for head in format_.heads]
        if not format_.call_triggers:
            return [
                f'{through(either([_loosely(head, name) for head in heads]))} " "? {arguments} {self._rest}'
                for name, arguments in self._arguments.items()
            ]
        return [
            f"{through(literal(trigger))} "
            f"{self._call([head.partition(trigger)[2] for head in heads if trigger in head])} {self._rest}"
            for trigger in format_.call_triggers
            if self._arguments
        ]

    def _usual_heads(self) -> list[str]:
        """Without those that only leave something out, so that more of a call is forced."""
        first, *others = self._format.heads
        return [first, *(head for head in others if not first.endswith(head) and self._format.call_triggers)]

    def _call(self, heads: list[str]) -> str:
        options = [
            f"{either([self._head(head, name) for head in heads])} {arguments}"
            for name, arguments in self._arguments.items()
        ]
        return self._rules.rule(either(options))

    def _head(self, head: str, name: str) -> str:
        if not self._format.call_triggers:
            # Cut as JSON is, or the lexer could not turn back to an answer that is JSON too.
            return " ".join(map(literal, _JSON_TOKEN.findall(head.replace("NAME", name))))
        before, has_id, after = head.partition("]ID")
        if not has_id:
            return literal(head.replace("NAME", name))
        id_ = f"/[a-zA-Z0-9]{{{self._format.id_length}}}/"
        return f"{literal(before.replace('NAME', name) + ']')} {id_} {literal(after)}"


def _loosely(head: str, name: str) -> str:
    return f" {regex(GAP)} ".join(literal(part.replace("NAME", name)) for part in between_gaps(head))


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
