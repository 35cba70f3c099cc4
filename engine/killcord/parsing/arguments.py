"""A call's arguments, in whatever syntax -> JSON, as they arrive. All that is passed on begins valid JSON."""

import json
import re
from collections.abc import Callable, Mapping

from killcord.parsing.formats import Literals, Tags
from killcord.parsing.scanning import SPACE, Malformed, Patterns, Reading, Scanner, Sink
from killcord.parsing.schemas import (
    ALL_TYPES,
    Schema,
    alternatives,
    choices,
    members,
    needs_quotes,
    type_of,
    types_of,
)
from killcord.values.checks import MAX_DEPTH, not_json
from killcord.values.tools import Tool

WORD = re.compile(r"""[^\s:=,{}()\[\]"'<]*""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,3999})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]*") for quote in "\"'"}
_HEX = re.compile(r"[0-9a-fA-F]{4}")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_to_json: Callable[[object], str] = json.JSONEncoder(ensure_ascii=False).encode


class ArgumentSyntax:
    """A format's arguments, compiled."""

    def __init__(self, syntax: Literals | Tags) -> None:
        self.syntax = syntax
        self.quote = syntax.quote if isinstance(syntax, Literals) else ""
        if isinstance(syntax, Tags):
            self.key = Patterns.of(syntax.open)
            self.value_end = Patterns.of(syntax.close)
            self.text_end = Patterns.of(syntax.close.rstrip(), syntax.close.strip(), exact=True)
        else:
            self.text_end = Patterns.of(syntax.quote, exact=True)


class ArgumentReader:
    def __init__(self, compiled: ArgumentSyntax, scanner: Scanner, emit: Sink) -> None:
        self._compiled = compiled
        self._scanner = scanner
        self._emit = emit

    def read(self, tool: Tool | None) -> Reading[str]:
        """Returns the end of the JSON, where only the end of the call shows that no more arguments come."""
        syntax = self._compiled.syntax
        if isinstance(syntax, Tags):
            return (yield from self._tagged(syntax, tool or Tool("")))
        yield from self._scanner.run(SPACE)
        if not (yield from self._scanner.skip(syntax.brackets[0])):
            raise Malformed
        self._emit("{")
        yield from self._items(syntax.brackets[1], MAX_DEPTH - 1, keyed=True)
        return ""

    def _value(self, room: int) -> Reading[None]:
        yield from self._scanner.run(SPACE)
        opening = yield from self._scanner.peek()
        if opening in _CLOSERS:
            if not room:
                raise Malformed
            self._emit("{" if self._scanner.take(1) == "{" else "[")
            yield from self._items(_CLOSERS[opening], room - 1, keyed=opening == "{")
        elif not (yield from self._string()):
            word = yield from self._word()
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise Malformed
            self._emit(_CONSTANTS.get(word, word))

    def _items(self, closer: str, room: int, *, keyed: bool) -> Reading[None]:
        scanner, comma = self._scanner, ""
        while True:
            yield from scanner.run(SPACE)
            if (yield from scanner.skip(closer)):
                break
            self._emit(comma)
            comma = ", "
            if keyed:
                if not (yield from self._string()):
                    self._emit(_to_json((yield from self._word())))
                yield from self._one_of(":=")
                self._emit(": ")
            yield from self._value(room)
            if (yield from self._one_of("," + closer)) == closer:
                break
        self._emit("}" if keyed else "]")

    def _one_of(self, characters: str) -> Reading[str]:
        yield from self._scanner.run(SPACE)
        if (yield from self._scanner.peek()) not in characters:
            raise Malformed
        return (yield from self._scanner.next())

    def _word(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scanner.run(WORD, parts.append)
        if not parts:
            raise Malformed
        return "".join(parts)

    def _string(self) -> Reading[bool]:
        """False if none begins here."""
        scanner = self._scanner
        if self._compiled.quote and (yield from scanner.skip(self._compiled.quote)):
            yield from self._bare_string()
            return True
        if (quote := (yield from scanner.peek())) not in _UNESCAPED:
            return False
        scanner.take(1)
        self._emit('"')
        while True:
            yield from scanner.run(_UNESCAPED[quote], self._characters)
            if (yield from scanner.next()) == quote:
                self._emit('"')
                return True
            escape = yield from scanner.next()
            if escape in '"\\/bfnrt':
                self._emit("\\" + escape)
            elif escape == "u" and _HEX.fullmatch((yield from scanner.peek(4))):
                self._emit("\\u" + scanner.take(4))
            else:  # as in a regex or a Windows path, where the backslash is meant
                self._characters(escape if escape == "'" else "\\" + escape)

    def _bare_string(self) -> Reading[None]:
        self._emit('"')
        if not (yield from self._scanner.until(self._compiled.text_end, self._characters)):
            raise Malformed
        self._emit('"')

    def _characters(self, text: str) -> None:
        self._emit(_to_json(text)[1:-1])

    def _tagged(self, syntax: Tags, tool: Tool) -> Reading[str]:
        properties, _, _ = members(tool.parameters, tool.parameters)
        lead = "{"
        while found := (yield from self._scanner.first(self._compiled.key)):
            key = found[1]["KEY"]
            self._emit(f"{lead}{_to_json(key)}: ")
            lead = ", "
            yield from self._scanner.skip(syntax.open.rpartition(">")[2])
            schema = properties.get(key, True)
            quoted = tool.strict and needs_quotes(schema, tool.parameters)
            yield from self._tagged_value(schema, tool.parameters, quoted)
        return "{}" if lead == "{" else "}"

    def _tagged_value(self, schema: object, root: Schema, quoted: bool) -> Reading[None]:
        scanner, types = self._scanner, types_of(schema, root)
        if quoted or ("string" not in types and (yield from scanner.peek()) in ("{", "[")):
            yield from self._value(MAX_DEPTH - 1)
            if not (yield from scanner.first(self._compiled.value_end)):
                raise Malformed
        elif types == {"string"} or (types == {"string", "null"} and not (yield from self._may_be_null())):
            yield from self._bare_string()
        else:
            parts: list[str] = []
            if not (yield from scanner.until(self._compiled.text_end, parts.append)):
                raise Malformed
            text = "".join(parts)
            if "string" not in types:
                self._emit(_typed(text, ALL_TYPES))
            elif any(text in choices(branch) for branch in alternatives(schema, root)):
                self._emit(_to_json(text))
            else:
                self._emit(_typed(text, types))

    def _may_be_null(self) -> Reading[bool]:
        return (yield from self._scanner.peek(4)) in ("null", "None")


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON of one of the types, or failing that as a string."""
    try:
        value = json.loads(_CONSTANTS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return _to_json(text)
    fits = type_of(value) in types - {"string"} and not not_json([value])
    return _to_json(value if fits else text)


def written(syntax: Literals | Tags, arguments: Mapping[str, object]) -> str:
    """The other way round: as a model would have written them."""
    if isinstance(syntax, Tags):
        return "".join(
            syntax.open.replace("KEY", key)
            + (value if isinstance(value, str) else _to_json(value))
            + syntax.close
            for key, value in arguments.items()
        )
    pairs = (
        written_key(syntax, key) + _written(syntax, arguments[key]) for key in in_order(syntax, arguments)
    )
    return syntax.brackets[0] + syntax.comma.join(pairs) + syntax.brackets[1]


def written_key(syntax: Literals, key: str) -> str:
    return (key if syntax.bare_keys and key and WORD.fullmatch(key) else _to_json(key)) + syntax.assign


def in_order(syntax: Literals | Tags, keys: Mapping[str, object]) -> list[str]:
    """Templates with a quote of their own also sort the keys."""
    return sorted(keys, key=str.lower) if isinstance(syntax, Literals) and syntax.quote else list(keys)


def _written(syntax: Literals, value: object) -> str:
    if syntax.quote and isinstance(value, str):
        return syntax.quote + value + syntax.quote
    if syntax.quote and isinstance(value, dict):
        return written(syntax, value)
    if syntax.quote and isinstance(value, list):
        return f"[{syntax.comma.join(_written(syntax, item) for item in value)}]"
    return _to_json(value)
