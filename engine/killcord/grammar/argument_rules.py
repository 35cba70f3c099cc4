"""A tool's schema -> the rules for its arguments, in a format's own syntax."""

import re
from dataclasses import dataclass

from killcord.grammar.lark import ANY_TEXT, Rules, Unenforceable, either, literal, regex
from killcord.parsing.arguments import in_order, written_key
from killcord.parsing.formats import Literals, Tags
from killcord.parsing.scanning import KEY_PATTERN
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

_NATIVE_DEPTH = 6  # deeper values are plain JSON, which the parser reads too, and in which schemas may recur
_NATIVE_VALUES = 2000
_CHUNK = 32  # characters


@dataclass
class ArgumentRules:
    rules: Rules
    syntax: Literals | Tags
    root: Schema
    _values: int = 0

    def arguments(self) -> str:
        syntax, root = self.syntax, self.root
        properties, required, left = members(root, root)
        is_open = not properties and resolved(root, root).get(
            "additionalProperties", "properties" not in root
        )
        if isinstance(syntax, Literals) and syntax.brackets == "{}":
            if syntax.quote and not (left or is_open):
                return self._object(syntax, properties, required, 0)
            takes_none = root.get("properties") == {} and keywords(root) <= {"type", "properties"}
            return self.rules.json(
                {**root, "type": "object"} | ({"additionalProperties": False} if takes_none else {})
            )
        if left and not self.rules.lenient:
            raise Unenforceable(
                f"this model writes arguments one by one, where {sorted(left)} cannot be held"
            )
        if (is_open or (left and not properties)) and self.rules.lenient:
            return self._any_members()
        if isinstance(syntax, Literals):
            return self._object(syntax, properties, required, 0)
        return self._sequence(
            [(self._tag(syntax, *item), item[0] in required) for item in properties.items()], ""
        )

    def _any_members(self) -> str:
        syntax = self.syntax
        if isinstance(syntax, Tags):
            before, after = map(literal, syntax.open.split("KEY"))
            return f"({before} {regex(KEY_PATTERN)} {after} {self._bare_text({}, syntax.close)})*"
        member = f"/[a-zA-Z_][a-zA-Z0-9_]*/ {literal(syntax.assign)} {self.rules.json({})}"
        opening, closing = map(literal, syntax.brackets)
        return f"{opening} ({member} ({literal(syntax.comma)} {member})*)? {closing}"

    def _sequence(self, items: list[tuple[str, bool]], comma: str) -> str:
        """In order, with those that are not required left out at will."""
        if not comma:
            return " ".join(f"({item})" if required else f"({item})?" for item, required in items)
        first = rest = ""
        for item, required in reversed(items):
            first = self.rules.rule(f"{item} {rest}" if required else either([f"{item} {rest}", first]))
            rest = self.rules.rule(f"({literal(comma)} {item}){'' if required else '?'} {rest}")
        return first

    def _tag(self, syntax: Tags, key: str, schema: object) -> str:
        if not re.fullmatch(KEY_PATTERN, key):
            raise Unenforceable(f"the name {key[:40]!r} cannot be written in this model's tags")
        close = literal(syntax.close)
        if "string" not in types_of(schema, self.root):
            options = [f"{self._literal(schema)} {close}"]
        elif needs_quotes(schema, self.root):
            text = (
                self._bare_text({}, syntax.close) if self.rules.lenient else f"{self._json(schema)} {close}"
            )
            options = [text]
        else:
            options = [
                self._bare_text(branch, syntax.close)
                if is_bare_text(branch)
                else self._bare_text({"enum": ["null", "None"]}, syntax.close)
                for branch in alternatives(schema, self.root)
                if is_bare_text(branch) or self._allows_null(branch)
            ]
        return f"{literal(syntax.open.replace('KEY', key))} {either(options)}"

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
        return self.rules.json(standalone(schema, self.root))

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

    def _object(self, syntax: Literals, properties: Schema, required: set[str], depth: int) -> str:
        items = [
            (
                f"{literal(written_key(syntax, key))} {self._value(syntax, properties[key], depth + 1)}",
                key in required,
            )
            for key in in_order(syntax, properties)
        ]
        opening, closing = map(literal, syntax.brackets)
        return f"{opening} {self._sequence(items, syntax.comma)} {closing}"

    def _value(self, syntax: Literals, schema: object, depth: int) -> str:
        self._values += 1
        if not syntax.quote or depth > _NATIVE_DEPTH or self._values > _NATIVE_VALUES:
            return self._literal(schema)
        branches = alternatives(schema, self.root)
        if not branches or any(
            branch.get("type") == "null" and not self._allows_null(branch) for branch in branches
        ):
            return self._literal(schema)
        return self.rules.rule(either([self._quoted_value(syntax, branch, depth) for branch in branches]))

    def _quoted_value(self, syntax: Literals, schema: Schema, depth: int) -> str:
        kind = schema.get("type")
        if not keywords(schema):
            return either(
                [f"{literal(syntax.quote)} {self._bare_text({}, syntax.quote)}", self._json(schema)]
            )
        if is_bare_text(schema) or (kind == "string" and self.rules.lenient):
            text = self._bare_text(schema if is_bare_text(schema) else {}, syntax.quote)
            return f"{literal(syntax.quote)} {text}"
        if kind == "array" and keywords(schema) == {"type", "items"} and isinstance(schema["items"], dict):
            item = self._value(syntax, schema["items"], depth + 1)
            return f'"[" ({item} ({literal(syntax.comma)} {item})*)? "]"'
        if kind == "object":
            properties, required, left = members(schema, self.root)
            if properties and not left:
                return self._object(syntax, properties, required, depth)
        return self._literal(schema)


def _characters(least: int, most: int | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"
