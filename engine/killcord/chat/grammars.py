"""What a request insists on -> a grammar for the whole reply, in the format that the parser reads."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from killcord.chat.argument_rules import ArgumentRules
from killcord.chat.bounds import check_patterns, check_schema
from killcord.chat.formats import Format
from killcord.chat.lark import ANY_TEXT, Rules, Unenforceable, either, literal, regex
from killcord.chat.outputs import JsonObject, JsonSchema, Output, Regex
from killcord.chat.parsing import Expected
from killcord.chat.scanning import GAP, between_gaps
from killcord.chat.schemas import outline, without
from killcord.chat.tools import ToolChoice, UseTool
from killcord.errors import InvalidRequest

_CACHED_TOOLS = 512
_OFTEN_UNSUPPORTED = frozenset({"pattern", "format", "$schema"})
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|.')


class Grammars:
    """Safe to use from several threads."""

    def __init__(self, format_: Format) -> None:
        self._format = format_
        # Agents send the same tools with every turn.
        self._tool_rules = lru_cache(_CACHED_TOOLS)(self._make_tool_rules)

    def of_completion(self, output: Output | None) -> str | None:
        rules = Rules("reply")
        return None if output is None else f"start: {_output(rules, output)}\n{rules}"

    def of_chat(
        self, expected: Expected, output: Output | None, choice: ToolChoice, poll: Callable[[], None]
    ) -> str | None:
        tools = expected.tools
        must_call = choice == "required" or isinstance(choice, UseTool)
        if not (must_call or output or any(tool.strict for tool in tools.values())):
            return None
        rules, format_ = Rules("reply"), self._format
        answer = _output(rules, output) if output else ""
        arguments, definitions = self._arguments(expected, choice, poll)
        calls = _Calls(rules, format_, arguments, expected.parallel and not isinstance(choice, UseTool))
        if not (must_call or output):
            # Reasoning needs no rule of its own here: it is free text too.
            start = either([ANY_TEXT, *calls.after_text()])
        else:
            options = [calls.at_once()] if arguments else []
            if not must_call:
                options.append(f"{literal('' if expected.start == 'answer' else format_.answer)} {answer}")
            start = rules.rule(either(options))
            if format_.thinking and expected.start in ("undecided", "opened", "reasoning"):
                opening, closing = (
                    literal(text.strip()) for text in (format_.thinking.open, format_.thinking.close)
                )
                thought = either(
                    [f'{rules.text_through(closing)} "\\n"? "\\n"? {start}', *calls.after_text()]
                )
                start = f"{opening} {thought} | {start}" if expected.start == "undecided" else thought
        return f"start: {start}\n{rules}{definitions}"

    def _arguments(
        self, expected: Expected, choice: ToolChoice, poll: Callable[[], None]
    ) -> tuple[dict[str, str], str]:
        """The rule for the arguments of each tool that may be called, and their definitions."""
        names: dict[str, str] = {}
        definitions: dict[str, str] = {}
        for index, tool in enumerate(expected.tools.values()):
            wanted = not isinstance(choice, UseTool) or choice.name == tool.name
            if not (wanted or tool.strict):
                continue
            poll()
            try:
                name, text = self._tool_rules(json.dumps(tool.parameters), tool.strict)
            except Unenforceable as error:
                place = f"tools[{index}].parameters"
                raise InvalidRequest(f"{place} is strict, but cannot be enforced: {error}", place) from None
            if wanted:
                names[tool.name], definitions[name] = name, text
        return names, "".join(definitions.values())

    def _make_tool_rules(self, schema_text: str, strict: bool) -> tuple[str, str]:
        prefix = "tool_" + hashlib.sha256(f"{strict}{schema_text}".encode()).hexdigest()[:16]

        def attempt(schema: Mapping[str, object]) -> tuple[str, str]:
            check_schema(schema)
            rules = Rules(prefix, lenient=not strict)
            name = rules.rule(ArgumentRules(rules, self._format.arguments, schema).arguments())
            rules.check(name or '""')
            return name, str(rules)

        schema = json.loads(schema_text)
        for candidate in () if strict else (schema, without(schema, _OFTEN_UNSUPPORTED), outline(schema)):
            try:
                return attempt(candidate)
            except Unenforceable:
                continue
        return attempt(schema if strict else {"type": "object"})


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
            place = "output.schema"
            check_schema(output.schema)
            rule = rules.json(output.schema)
        elif isinstance(output, Regex):
            place = "output.pattern"
            check_patterns([output.pattern])
            rule = rules.terminal(regex(output.pattern))
        else:
            place = "output.choices"
            rule = rules.terminal(either(list(map(literal, output.choices))) or '""')
        rules.check(rule)
    except Unenforceable as error:
        raise InvalidRequest(f"{place} cannot be enforced: {error}", place) from None
    return rule
