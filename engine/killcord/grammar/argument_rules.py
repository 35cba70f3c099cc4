"""A tool's schema -> the rules for its arguments, in a format's own syntax."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from killcord.grammar.lark import (
    ANY_TEXT,
    SOME_SPACE,
    Rules,
    Unenforceable,
    either,
    exactly,
    literal,
    loosely,
)
from killcord.grammar.quoted_lark import quoted_lark
from killcord.parsing.arguments import in_order, written_key
from killcord.parsing.formats import FIELDS, KEY, Literals, Tags, filled
from killcord.parsing.schemas import (
    Schema,
    alternatives,
    choices,
    is_bare_text,
    keywords,
    listed,
    members,
    needs_quotes,
    resolved,
    standalone,
    types_of,
)
from killcord.values.tools import LARK

_NATIVE_DEPTH = 6  # deeper values are plain JSON, which the parser reads too, and in which schemas may recur
_NATIVE_VALUES = 2000
_CHUNK = 32  # characters
_MOST_UNORDERED = 64
_JSON, _PYTHON = Literals(), Literals(python=True)


@dataclass
class ArgumentRules:
    rules: Rules
    syntax: Literals | Tags
    root: Schema
    _values: int = 0
    _any_values: dict[int, str] = field(default_factory=dict)  # by depth

    def arguments(self) -> str:
        syntax, root = self.syntax, self.root
        properties, required, left = members(root, root)
        is_open = self._is_open(root)
        has_lark = any(LARK in resolved(part, root) for part in properties.values())
        if isinstance(syntax, Literals) and syntax.brackets == "{}" and not has_lark:
            if syntax.bare_keys:
                is_json = (left or (is_open and not properties)) and not self.rules.lenient
            else:
                is_json = not (
                    properties and not left and (self.rules.lenient or (syntax.sorts and not is_open))
                )
            if is_json:
                return self._json_object()
        if left and not self.rules.lenient:
            raise Unenforceable(f"its arguments are written one by one, where {sorted(left)} cannot be held")
        is_open = self.rules.lenient and (is_open or bool(left and not properties))
        if isinstance(syntax, Literals):
            return self._object(syntax, properties, required, 0, is_open=is_open)
        return self._tags(syntax, properties, required, 0, is_open=is_open)

    def _is_open(self, schema: Schema) -> bool:
        """To keys that it does not list."""
        own = resolved(schema, self.root)
        lists_none = "properties" not in own and not members(own, self.root)[0]
        return own.get("additionalProperties", lists_none) is not False

    def _json_object(self) -> str:
        root = self.root
        takes_none = root.get("properties") == {} and keywords(root) <= {"type", "properties"}
        closed = {"additionalProperties": False} if takes_none else {}
        return self.rules.json({**root, "type": "object", **closed}, any_spacing=True)

    def _other_members(self, syntax: Literals, listed_keys: Schema, depth: int) -> str:
        """One or more, with any values."""
        quotes = "\"'" if syntax.python else '"'
        shapes = [rf"/{quote}(?:[^{quote}\\\x00-\x1f]|\\[\\nt{quote}])*{quote}/" for quote in quotes]
        if syntax.bare_keys:
            shapes = [r"/[\w$][\w$.\-]*/", *(shapes if syntax.quote else ())]
        taken = [spelling for key in listed_keys for spelling in _key_spellings(syntax, key)]
        key = self.rules.terminal(f"{_other_than(either(shapes), taken)} {self._spaced(syntax.assign)}")
        member = self.rules.rule(f"{key} {self._value(syntax, {}, depth + 1)}")
        return f"{member} ({self._spaced(',')} {member})*"

    def _spaced(self, punctuation: str) -> str:
        return self.rules.terminal(f"{SOME_SPACE}? {literal(punctuation.strip())} {SOME_SPACE}?")

    def _bracketed(self, brackets: str, inside: str) -> str:
        opening = self.rules.terminal(f"{literal(brackets[0])} {SOME_SPACE}?")
        return f"{opening} {inside} {self.rules.terminal(f'{SOME_SPACE}? {literal(brackets[1])}')}"

    def _sequence(self, items: list[tuple[str, bool]], comma: str) -> str:
        """With those that are not required left out at will. Only a strict tool's have an order."""
        if self.rules.lenient and 1 < len(items) <= _MOST_UNORDERED:
            return self.rules.in_any_order(items, comma)
        if not comma:
            return " ".join(f"({item})" if required else f"({item})?" for item, required in items)
        first = rest = ""
        for item, required in reversed(items):
            first = self.rules.rule(f"{item} {rest}" if required else either([f"{item} {rest}", first]))
            rest = self.rules.rule(f"({comma} {item}){'' if required else '?'} {rest}")
        return first

    def _tags(
        self, syntax: Tags, properties: Schema, required: set[str], depth: int, *, is_open: bool = False
    ) -> str:
        keys = in_order(syntax, properties)
        items = [(self._tag(syntax, key, properties[key], depth), key in required) for key in keys]
        if is_open:
            value = self.rules.text_through(" ".join(exactly(syntax.close.strip())))
            items.append((f"({self._opening(syntax, _other_than(exactly(KEY)[0], keys))} {value})+", False))
        return self._sequence(items, "")

    def _opening(self, syntax: Tags, key: str) -> str:
        comma = f"({' '.join(loosely(syntax.comma))})?" if syntax.comma.strip() else ""
        pieces = [key if piece == exactly(KEY)[0] else piece for piece in loosely(syntax.open)]
        return self.rules.terminal(
            " ".join([comma, *pieces, literal(syntax.open[len(syntax.open.rstrip()) :])])
        )

    def _tag(self, syntax: Tags, key: str, schema: object, depth: int) -> str:
        if not re.fullmatch(FIELDS[KEY], key):
            raise Unenforceable(f"the name {key[:40]!r} cannot be written in this model's tags")
        close = filled(syntax.close, {KEY: key})
        end = self.rules.terminal(f"{SOME_SPACE}? {literal(close.lstrip())}")
        if "string" not in types_of(schema, self.root):
            nested = self._nested(syntax, schema, depth + 1) if syntax.item else []
            options = [f"{value} {end}" for value in (self._value(syntax, schema, depth + 1), *nested)]
        elif needs_quotes(schema, self.root):
            options = [self._bare_text({}, close) if self.rules.lenient else f"{self._json(schema)} {end}"]
        else:
            options = [
                self._bare_text(branch if is_bare_text(branch) else {"enum": ["null", "None"]}, close)
                for branch in alternatives(schema, self.root)
                if is_bare_text(branch) or self._allows_null(branch)
            ]
        return f"{self._opening(syntax, literal(key))} {either(options)}"

    def _nested(self, syntax: Tags, schema: object, depth: int) -> list[str]:
        """Lists and objects as tags within tags."""
        branches = alternatives(schema, self.root)
        shaped = [branch for branch in branches if branch.get("type") != "null"]
        if len(shaped) != 1 or not self._has_room(depth):
            return []
        if items := self._items(shaped[0]):
            return [
                _repeated(self.rules.rule(self._tag(syntax, syntax.item, items[0], depth)), "", *items[1:])
            ]
        properties, required, left = members(shaped[0], self.root)
        is_plain = shaped[0].get("type") == "object" and properties and not left
        return [self._tags(syntax, properties, required, depth)] if is_plain else []

    def _items(self, schema: Schema) -> tuple[Schema, int, int | None] | None:
        """Their schema, and how few and how many. None if there is more to enforce about the list."""
        items = schema.get("items", {} if self.rules.lenient else None)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        known = {"type", "items", "minItems", "maxItems", *(["uniqueItems"] if self.rules.lenient else [])}
        is_plain = schema.get("type") == "array" and keywords(schema) <= known and isinstance(items, dict)
        is_counted = (
            type(least) is int
            and least >= 0
            and (most is None or (type(most) is int and most >= max(1, least)))
        )
        return (items, least, most) if is_plain and is_counted else None

    def _has_room(self, depth: int) -> bool:
        self._values += 1
        return depth <= _NATIVE_DEPTH and self._values <= _NATIVE_VALUES

    def _bare_text(self, schema: Schema, close: str) -> str:
        """A string with no escapes, and what closes it."""
        marker = close.strip()
        if "enum" in schema or "const" in schema:
            if any(marker in choice for choice in choices(schema)):
                raise Unenforceable(f"this model cannot write a value that holds {marker}")
            return self.rules.terminal(either([literal(choice + close) for choice in choices(schema)]))
        if "minLength" in schema or "maxLength" in schema:
            return self._counted_text(schema.get("minLength", 0), schema.get("maxLength"), close)
        return f"{self.rules.text_through(literal(marker))} {literal(close.partition(marker)[2])}"

    def _counted_text(self, least: int, most: int | None, close: str) -> str:
        """The lexer runs out of fuel on an intersection with a long count, so each of these is short."""
        if most is not None and most < least:
            raise Unenforceable("a minLength is above its maxLength")
        lead, marker, trail = close.partition(close.strip())
        clean, run_up = f"~({ANY_TEXT} {literal(marker)} {ANY_TEXT})", ""
        if chunks := least // _CHUNK:
            # A marker that lies across two chunks has its larger part in one of them.
            half = (len(marker) + 1) // 2
            ends = either([literal(marker[:at]) for at in range(half, len(marker))])
            clean += f" & ~({either([literal(marker[at:]) for at in range(1, half)])} {ANY_TEXT})"
            chunk = self.rules.terminal(f"{_characters(_CHUNK, _CHUNK)} & {clean} & ~({ANY_TEXT} {ends})")
            run_up = f"{chunk}{{{chunks}}}"
            least, most = least % _CHUNK, None if most is None else most - chunks * _CHUNK

        def unmarked(low: int, high: int | None) -> str:
            return f"({_characters(low, high)} & {clean})"

        edge = least + len(lead + marker) - 1  # a marker that begins too early has ended by here
        if not least or most is None or most <= edge:
            return self.rules.terminal(f"{run_up} {unmarked(least, most)} {literal(close)}")
        # Past the edge no intersection is needed: the rule is lazy, and so ends at the first marker.
        texts = [unmarked(least + len(lead), edge), f"{unmarked(edge, edge)} {_characters(0, most - edge)}"]
        options = [f"{either(texts)} {either([literal(lead), ''])}"]
        options += [f"{unmarked(least, least)} {literal(lead)}"] if lead else []
        through_marker = self.rules.rule(f"{run_up} {either(options)} {literal(marker)}", "[lazy]")
        return f"{through_marker} {literal(trail)}"

    def _json(self, schema: object) -> str:
        if LARK in (own := resolved(schema, self.root)):
            return f'"\\"" {self.rules.rule(quoted_lark(own[LARK]))} "\\""'
        return self.rules.json(standalone(schema, self.root), any_spacing=True)

    def _literal(self, schema: object) -> str:
        """JSON, or one of the constants that templates write in Python's way."""
        options = [self._json(schema)]
        for branch in alternatives(schema, self.root):
            if branch.get("type") == "boolean" and keywords(branch) == {"type"}:
                options += ['"True"', '"False"']
            elif self._allows_null(branch):
                options.append('"None"')
        return either(options)

    @staticmethod
    def _allows_null(branch: Schema) -> bool:
        others = keywords(branch) - {"type", "enum", "minLength", "maxLength"}
        return branch.get("type") == "null" and not others and None in (listed(branch, "enum") or [None])

    def _object(
        self, syntax: Literals, properties: Schema, required: set[str], depth: int, *, is_open: bool
    ) -> str:
        def member(key: str) -> str:
            spellings = either(list(map(literal, _key_spellings(syntax, key))))
            name = self.rules.terminal(f"{spellings} {self._spaced(syntax.assign)}")
            return f"{name} {self._value(syntax, properties[key], depth + 1)}"

        items = [(member(key), key in required) for key in in_order(syntax, properties)]
        items += [(self._other_members(syntax, properties, depth), False)] if is_open else []
        return self._bracketed(syntax.brackets, self._sequence(items, self._spaced(",")))

    def _value(self, syntax: Literals | Tags, schema: object, depth: int) -> str:
        native = (
            syntax if isinstance(syntax, Literals) and syntax.quote else _PYTHON if syntax.python else _JSON
        )
        # In plain JSON only the order of keys is at stake, which a strict tool's schema decides.
        if (native is _JSON and not self.rules.lenient) or not self._has_room(depth):
            return self._literal(schema)
        if schema == {}:
            if depth not in self._any_values:
                self._any_values[depth] = self.rules.rule(self._native_value(native, {}, depth))
            return self._any_values[depth]
        branches = alternatives(schema, self.root)
        if not branches or any(
            branch.get("type") == "null" and not self._allows_null(branch) for branch in branches
        ):
            return self._literal(schema)
        return self.rules.rule(either([self._native_value(native, branch, depth) for branch in branches]))

    def _native_value(self, syntax: Literals, schema: Schema, depth: int) -> str:
        kind, lenient = schema.get("type"), self.rules.lenient
        properties, required, left = members(schema, self.root) if kind == "object" else ({}, set(), set())
        braces = replace(syntax, brackets="{}")
        if not left and (properties or (kind == "object" and lenient and syntax is not _JSON)):
            return self._object(
                braces, properties, required, depth, is_open=lenient and self._is_open(schema)
            )
        if (items := self._items(schema)) and (syntax is not _JSON or items[0]):
            item = self.rules.rule(self._value(syntax, items[0], depth + 1))
            return self._bracketed("[]", _repeated(item, self._spaced(","), *items[1:]))
        if syntax is _JSON:
            return self._literal(schema)
        if not keywords(schema):
            inside = [
                self._native_value(syntax, {"type": it}, depth) for it in ("object", "array") if lenient
            ]
            return either(
                [self._string(syntax, {}), self._json(schema), *inside, '"True"', '"False"', '"None"']
            )
        if is_bare_text(schema) or (kind == "string" and lenient):
            text = self._string(syntax, schema if is_bare_text(schema) else {})
            return text if syntax.quote else either([text, self._json(schema)])
        return self._literal(schema)

    def _string(self, syntax: Literals, schema: Schema) -> str:
        """Between the family's own quotes, or else Python's, within which a line may break."""
        if syntax.quote:
            return f"{literal(syntax.quote)} {self._bare_text(schema, syntax.quote)}"
        if "enum" in schema or "const" in schema:
            spelled = (choice.replace("\\", "\\\\").replace("'", "\\'") for choice in choices(schema))
            return self.rules.terminal(either([literal(f"'{choice}'") for choice in spelled]))
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        escaped = "." if (least, most) == (0, "") else r"""[nt\\'"]"""
        return self.rules.terminal(
            either([rf"/{quote}(?:[^{quote}\\]|\\{escaped}){{{least},{most}}}{quote}/" for quote in "'\""])
        )


def _key_spellings(syntax: Literals, key: str) -> list[str]:
    as_python = [repr(key)] if syntax.python and not syntax.bare_keys and key.isprintable() else []
    return [written_key(syntax, key).removesuffix(syntax.assign), *as_python]


def _other_than(terminal: str, texts: Sequence[str]) -> str:
    return f"({terminal} & ~{either(list(map(literal, texts)))})" if any(texts) else terminal


def _repeated(item: str, comma: str, least: int, most: int | None) -> str:
    more = "" if most == 1 else f"({comma} {item}){{{max(0, least - 1)},{'' if most is None else most - 1}}}"
    return f"({item} {more}){'' if least else '?'}"


def _characters(least: int, most: int | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"
