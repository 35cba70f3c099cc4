"""A schema as its author meant it and as llguidance can take it. What fits the result fits the original.

An object that lists properties and is silent on others gets no others: a model would invent them.
"""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import product
from typing import Any

from llguidance import LLMatcher

from killcord.parsing.schemas import Schema, keywords, listed, target_of

_ASKS_FOR_MORE = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_ASKS_FOR_MORE |= {"if", "dependencies", "dependentSchemas", "dependentRequired", "enum", "const"}
_MOVED = {"allOf", "$ref", "$defs", "definitions", "$id", "$schema"}
_UNIONS = ("anyOf", "oneOf")


class _Opaque(Exception):
    """A reference that only llguidance can follow, or nobody."""


def narrowed(root: Schema) -> Schema:
    try:
        return _Narrowing(root).run()
    except (_Opaque, RecursionError):
        return root


class _Narrowing:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._numbers: dict[tuple[int, ...], int] = {}
        self._definitions: list[list[Any]] = []
        self._seen: dict[tuple[int, ...], list[Any]] = {}  # which keeps their ids from being used again

    def run(self) -> Schema:
        """What references lead to becomes numbered definitions, since parts move as they are merged."""
        top = self._value([self._root])
        definitions = {
            str(number): self._value(schemas, defining=True)
            for number, schemas in enumerate(self._definitions)
        }
        dialect = {"$schema": self._root["$schema"]} if "$schema" in self._root else {}
        return {**dialect, **top, **({"$defs": definitions} if definitions else {})}

    def _value(self, schemas: list[Any], defining: bool = False) -> Any:
        """One schema for a value that must fit all of these. Only seen together do they list its keys."""
        schemas = [schema for schema in schemas if schema is not True]
        if not schemas or not all(isinstance(schema, Mapping) for schema in schemas):
            return next((schema for schema in schemas if not isinstance(schema, Mapping)), True)
        if len(schemas) == 1 and keywords(schemas[0]) == {"$ref"}:
            return self._reference([self._target(schemas[0])])
        if (key := tuple(map(id, schemas))) in self._seen and not defining:
            return self._reference(schemas)
        self._seen[key] = schemas
        return self._combined([part for schema in schemas for part in self._parts(schema, ())])

    def _combined(self, parts: list[dict[str, Any]]) -> Schema:
        """A `oneOf` becomes an `anyOf`: `Rules.json` sees to it that its branches do not overlap."""
        for at, union in product(range(len(parts)), _UNIONS):
            if isinstance(branches := parts[at].pop(union, None), list):
                before, after = (list(filter(keywords, some)) for some in (parts[: at + 1], parts[at + 1 :]))
                return {"anyOf": [self._value([*before, branch, *after]) for branch in branches]}
            if branches is not None:
                raise _Opaque
        return self._merged(parts)

    def _merged(self, parts: list[dict[str, Any]]) -> Schema:
        described: dict[str, list[Any]] = {}
        for part in parts:
            for name, value in _mapping(part, "properties").items():
                described.setdefault(name, []).append(value)
        for part in parts:
            if (
                isinstance(others := part.get("additionalProperties"), Mapping)
                and "patternProperties" not in part
            ):
                for name in described.keys() - _mapping(part, "properties").keys():
                    described[name].append(others)
                part["properties"] = described
        properties = {name: self._value(values) for name, values in described.items()}
        items: list[Any] = []
        for part in parts:
            if _mapping(part, "properties"):
                part["properties"] = dict.fromkeys(part["properties"], True)
            if isinstance(part.get("items"), Mapping) and "prefixItems" not in part:
                items.append(part.pop("items"))
            self._within(part)

        top: dict[str, Any] = parts[0] if len(parts) == 1 else {"allOf": parts or [{}]}
        if items:
            top["items"] = self._value(items)
        if properties:
            top["properties"] = properties
            required = {name: True for part in parts for name in map(str, listed(part, "required"))}
            known = properties | {name: True for name in required if name not in properties}
            least = max(
                (n for part in parts for n in listed(part, "minProperties") if type(n) is int), default=0
            )
            if least <= len(known) and not any(_ASKS_FOR_MORE & part.keys() for part in parts):
                top |= {"properties": known, "additionalProperties": False}
        return top

    def _within(self, part: dict[str, Any]) -> None:
        """The keywords that concern no other part."""
        for keyword in sorted(
            part.keys() & {"additionalProperties", "additionalItems", "items", "prefixItems"}
        ):
            given = part[keyword]
            part[keyword] = (
                [self._value([one]) for one in given] if isinstance(given, list) else self._value([given])
            )
        if patterns := _mapping(part, "patternProperties"):
            part["patternProperties"] = {pattern: self._value([one]) for pattern, one in patterns.items()}
        if isinstance(step := part.get("multipleOf"), float) and step > 0:
            part["multipleOf"] = _readable_step(step)

    def _parts(self, schema: object, inside: tuple[int, ...]) -> Iterator[dict[str, Any]]:
        """Copies, without `allOf` and `$ref`."""
        if schema is True:
            return
        if (
            not isinstance(schema, Mapping)
            or id(schema) in inside
            or ("$id" in schema and schema is not self._root)
        ):
            raise _Opaque
        own = {key: value for key, value in schema.items() if key not in _MOVED}
        # In the order in which they stand, which is the order of the keys that are written.
        sources = {
            "allOf": listed(schema, "allOf"),
            "$ref": [self._target(schema)] if "$ref" in schema else [],
        }
        if not any(sources.values()):
            yield own
            return
        for keyword in dict.fromkeys(
            [*(key for key in schema if key in (*sources, "properties")), "properties"]
        ):
            if keyword == "properties" and keywords(own):
                yield own
            for other in sources.get(keyword, ()):
                yield from self._parts(other, (*inside, id(schema)))

    def _target(self, schema: Schema) -> object:
        if (target := target_of(schema["$ref"], self._root)) is None:
            raise _Opaque
        return target

    def _reference(self, schemas: list[Any]) -> Schema:
        if (key := tuple(map(id, schemas))) not in self._numbers:
            self._numbers[key] = len(self._definitions)
            self._definitions.append(schemas)
        return {"$ref": f"#/$defs/{self._numbers[key]}"}


def _mapping(part: Schema, keyword: str) -> Schema:
    value = part.get(keyword)
    return value if isinstance(value, Mapping) else {}


def _readable_step(step: float) -> float | Decimal:
    """llguidance multiplies by ten until a float is whole. That takes 0.07 past 7, but not its neighbour."""
    neighbours = (step + nudge * math.ulp(step) for nudge in (0, -1, 1, -2, 2))
    for spelling in (repr(step), *(f"{near:.{digits}e}" for near in neighbours for digits in (16, 17, 18))):
        if not LLMatcher.validate_grammar(f'start: %json {{"multipleOf": {Decimal(spelling)}}}'):
            return Decimal(spelling)
    return step
