"""A call's arguments, in whatever syntax -> JSON, as they arrive. All that is passed on begins valid JSON."""

import json
import re
from collections.abc import Callable, Mapping

from killcord.parsing.formats import KEY, WORD, Literals, Tags, filled
from killcord.parsing.scanning import SPACE, Found, Malformed, Patterns, Reading, Scanner, Sink
from killcord.parsing.schemas import (
    ALL_TYPES,
    Schema,
    alternatives,
    choices,
    items_of,
    members,
    needs_quotes,
    type_of,
    types_of,
)
from killcord.values.checks import MAX_DEPTH, not_json
from killcord.values.tools import Tool

_BARE_WORD = re.compile(r"""[^\s:=,{}()\[\]"'<]*""")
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
        self.key = Patterns.of(*([syntax.open] if isinstance(syntax, Tags) else []))
        self.text_end = Patterns.of(self.quote, exact=True)
        self.comma = Patterns.of(syntax.comma)
        self._ends = _ValueEnds(syntax, "") if isinstance(syntax, Tags) and KEY not in syntax.close else None

    def ends(self, syntax: Tags, key: str) -> "_ValueEnds":
        return self._ends or _ValueEnds(syntax, key)


class _ValueEnds:
    def __init__(self, syntax: Tags, key: str) -> None:
        close = filled(syntax.close, {KEY: key}).rstrip()
        self.text = Patterns.of(close, close.lstrip(), exact=True)
        self.wrapped = Patterns.of(syntax.wrapper[1] + close, close, exact=True)


class ArgumentReader:
    def __init__(self, compiled: ArgumentSyntax, scanner: Scanner, emit: Sink) -> None:
        self._compiled = compiled
        self._scanner = scanner
        self._emit = emit

    def read(self, tool: Tool | None) -> Reading[str]:
        """Returns the end of the JSON, where only the end of the call shows that no more arguments come."""
        syntax = self._compiled.syntax
        if isinstance(syntax, Tags):
            tool = tool or Tool("")
            first = yield from self._scanner.first(self._compiled.key)
            return (yield from self._tagged(syntax, first, tool.parameters, tool, MAX_DEPTH - 1))
        yield from self._scanner.run(SPACE)
        if (yield from self._scanner.peek()) == '"':
            return (yield from self._quoted_object())
        if not (yield from self._scanner.skip(syntax.brackets[0])):
            raise Malformed
        self._emit("{")
        yield from self._items(syntax.brackets[1], MAX_DEPTH - 1, keyed=True)
        return ""

    def _quoted_object(self) -> Reading[str]:
        parts: list[str] = []
        yield from ArgumentReader(self._compiled, self._scanner, parts.append)._string()
        text = _typed(json.loads("".join(parts)), frozenset({"object"}))
        if not text.startswith("{"):
            raise Malformed
        return text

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
        yield from self._scanner.run(_BARE_WORD, parts.append)
        if not parts:
            raise Malformed
        return "".join(parts)

    def _string(self) -> Reading[bool]:
        """False if none begins here."""
        scanner = self._scanner
        if self._compiled.quote and (yield from scanner.skip(self._compiled.quote)):
            yield from self._bare_string(self._compiled.text_end)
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

    def _bare_string(self, end: Patterns) -> Reading[None]:
        self._emit('"')
        if not (yield from self._scanner.until(end, self._characters)):
            raise Malformed
        self._emit('"')

    def _characters(self, text: str) -> None:
        self._emit(_to_json(text)[1:-1])

    def _tagged(
        self, syntax: Tags, found: Found | None, schema: object, tool: Tool, room: int
    ) -> Reading[str]:
        """An object's members or a list's items, from the one found. Returns the closing bracket."""
        root = tool.parameters
        is_list = schema is not root and _is_list(syntax, found, types_of(schema, root))
        branches = alternatives(schema, root)
        properties = {name: part for one in branches for name, part in members(one, root)[0].items()}
        opening, closing = "[]" if is_list else "{}"
        lead = opening
        while found:
            key = found[1]["key"]
            self._emit(lead if is_list else f"{lead}{_to_json(key)}: ")
            lead = ", "
            yield from self._scanner.skip(syntax.open[len(syntax.open.rstrip()) :])
            part = items_of(schema, root) if is_list else properties.get(key, True)
            yield from self._tagged_value(syntax, found[1], part, tool, room)
            if syntax.comma.strip():
                yield from self._scanner.first(self._compiled.comma)
            found = yield from self._scanner.first(self._compiled.key)
        return opening + closing if lead == opening else closing

    def _tagged_value(
        self, syntax: Tags, tag: re.Match[str], schema: object, tool: Tool, room: int
    ) -> Reading[None]:
        scanner, root, ends = self._scanner, tool.parameters, self._compiled.ends(syntax, tag["key"])
        types = types_of(schema, root)
        if types == ALL_TYPES and WORD in syntax.open:
            types = frozenset({"string"}) if tag["word"] == syntax.words[0] else types - {"string"}
        if tool.strict and needs_quotes(schema, root):
            yield from self._value(room)
        elif (
            syntax.item
            and types & {"array", "object"}
            and (first := (yield from scanner.first(self._compiled.key)))
        ):
            if not room:
                raise Malformed
            self._emit((yield from self._tagged(syntax, first, schema, tool, room - 1)))
        elif "string" not in types and (yield from scanner.peek()) in ("{", "["):
            yield from self._value(room)
        else:
            yield from self._tagged_text(syntax, ends, schema, root, types)
            return
        yield from scanner.run(SPACE)
        if not (yield from scanner.first(ends.text)):
            raise Malformed

    def _tagged_text(
        self, syntax: Tags, ends: _ValueEnds, schema: object, root: Schema, types: frozenset[str]
    ) -> Reading[None]:
        scanner = self._scanner
        if syntax.wrapper[0] and (yield from scanner.skip(syntax.wrapper[0])):
            yield from self._bare_string(ends.wrapped)
        elif types == {"string"} or (types == {"string", "null"} and not (yield from self._may_be_null())):
            yield from self._bare_string(ends.text)
        else:
            parts: list[str] = []
            if not (yield from scanner.until(ends.text, parts.append)):
                raise Malformed
            text = "".join(parts)
            if syntax.item and not text.strip() and "string" not in types:
                self._emit("[]" if "array" in types else "{}" if "object" in types else "null")
            elif "string" not in types:
                self._emit(_typed(text, ALL_TYPES))
            elif any(text in choices(branch) for branch in alternatives(schema, root)):
                self._emit(_to_json(text))
            else:
                self._emit(_typed(text, types))

    def _may_be_null(self) -> Reading[bool]:
        return (yield from self._scanner.peek(4)) in ("null", "None")


def _is_list(syntax: Tags, first: Found | None, types: frozenset[str]) -> bool:
    return "array" in types and first is not None and first[1]["key"] == syntax.item


def _typed(text: str, types: frozenset[str]) -> str:
    """As JSON of one of the types, or failing that as a string."""
    if "number" in types and _NUMBER.fullmatch(text.strip()):
        return text.strip()
    try:
        value = json.loads(_CONSTANTS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return _to_json(text)
    fits = type_of(value) in types - {"string"} and not not_json([value])
    return _to_json(value if fits else text)


def written(syntax: Literals | Tags, arguments: Mapping[str, object]) -> str:
    """The other way round: as a model would have written them."""
    if isinstance(syntax, Tags):
        return syntax.comma.join(
            filled(syntax.open, {KEY: key, WORD: syntax.words[not isinstance(value, str)]})
            + (value if isinstance(value, str) else _to_json(value))
            + filled(syntax.close, {KEY: key})
            for key, value in arguments.items()
        )
    pairs = (
        written_key(syntax, key) + _written(syntax, arguments[key]) for key in in_order(syntax, arguments)
    )
    return syntax.brackets[0] + syntax.comma.join(pairs) + syntax.brackets[1]


def written_key(syntax: Literals, key: str) -> str:
    return (key if syntax.bare_keys and key and _BARE_WORD.fullmatch(key) else _to_json(key)) + syntax.assign


def in_order(syntax: Literals | Tags, keys: Mapping[str, object]) -> list[str]:
    return sorted(keys, key=str.lower) if syntax.sorts else list(keys)


def _written(syntax: Literals, value: object) -> str:
    if syntax.quote and isinstance(value, str):
        return syntax.quote + value + syntax.quote
    if syntax.quote and isinstance(value, dict):
        return written(syntax, value)
    if syntax.quote and isinstance(value, list):
        return f"[{syntax.comma.join(_written(syntax, item) for item in value)}]"
    return _to_json(value)
