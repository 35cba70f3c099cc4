"""What the parser and the grammars need to know of a JSON schema. It need not be well formed."""

import json
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(_TYPE_NAMES.values())
_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions", "x-guidance", "discriminator"}
)
_MAX_VISITS = 256  # references can go round in circles


def type_of(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def keywords(schema: Schema) -> set[str]:
    """Those that constrain."""
    return schema.keys() - _ANNOTATIONS


def listed(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def resolved(schema: object, root: Schema) -> Schema:
    """Past references and `allOf`s of one that have nothing beside them."""
    for _ in range(_MAX_VISITS):
        if not isinstance(schema, Mapping):
            return {} if schema is True else {"enum": []}
        if keywords(schema) == {"$ref"} and (target := target_of(schema["$ref"], root)) is not None:
            schema = target
        elif keywords(schema) == {"allOf"} and len(listed(schema, "allOf")) == 1:
            schema = listed(schema, "allOf")[0]
        else:
            break
    return schema if isinstance(schema, Mapping) else {}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The branches of an `anyOf` or a list of types, or else the schema alone."""
    schema = resolved(schema, root)
    if keywords(schema) == {"anyOf"}:
        return [resolved(branch, root) for branch in listed(schema, "anyOf")]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": kind} for kind in schema["type"]]
    return [schema]


def types_of(schema: object, root: Schema) -> frozenset[str]:
    """The types that a value may have, with integers as numbers."""
    types: set[str] = set()
    waiting = [schema]
    for _ in range(_MAX_VISITS):
        if not waiting:
            return frozenset(types)
        node = resolved(waiting.pop(), root)
        named = {"number" if kind == "integer" else str(kind) for kind in listed(node, "type")}
        if "const" in node or "enum" in node:
            types |= set(map(type_of, _values(node))) & (named or ALL_TYPES)
        elif "type" in node:
            types |= named
        else:
            branches = listed(node, "anyOf") or listed(node, "oneOf") or listed(node, "allOf")[:1]
            target = target_of(node.get("$ref"), root)
            if not branches and target is None:
                break
            waiting += branches or [target]
    return ALL_TYPES


def is_bare_text(schema: Schema) -> bool:
    """Whether it is a string that a grammar can hold to the schema without JSON's quotes."""
    if keywords(schema) - {"type"} in ({"enum"}, {"const"}):
        return schema.get("type", "string") == "string" and bool(choices(schema))
    lengths = [schema.get(keyword, 0) for keyword in ("minLength", "maxLength")]
    return (
        schema.get("type") == "string"
        and keywords(schema) <= {"type", "minLength", "maxLength"}
        and all(type(length) is int and length >= 0 for length in lengths)
    )


def choices(schema: Schema) -> list[str]:
    return [value for value in _values(schema) if isinstance(value, str)]


def needs_quotes(schema: object, root: Schema) -> bool:
    """Whether a strict tool's value between tags must be JSON, to be checked or to be told from others."""
    branches = alternatives(schema, root)
    others = [branch for branch in branches if not is_bare_text(branch)]
    if len(others) == len(branches):
        return "string" in types_of(schema, root)
    return any(branch.get("type") != "null" for branch in others)


def members(schema: Schema, root: Schema) -> tuple[dict[str, Any], set[str], set[str]]:
    """An object's properties, the required ones, and the keywords that those two do not account for."""
    schema = resolved(schema, root)
    parts = [schema, *(resolved(part, root) for part in listed(schema, "allOf"))]
    properties: dict[str, Any] = {}
    required: set[str] = set()
    left: set[str] = set()
    for part in parts:
        left |= keywords(part) - {"properties", "required", "additionalProperties", "type"}
        left -= {"allOf"} if len(parts) > 1 and part is schema else set()
        left |= {"type"} if part.get("type", "object") != "object" else set()
        required |= set(map(str, listed(part, "required")))
        for name, value in _properties(part).items():
            properties[name] = {"allOf": [properties[name], value]} if name in properties else value
    properties |= dict.fromkeys(sorted(required - properties.keys()), True)
    for part in parts:
        if part.get("additionalProperties", True) is not True and properties.keys() - _properties(part):
            left.add("additionalProperties")
    return properties, required, left


def items_of(schema: object, root: Schema) -> object:
    return next((branch["items"] for branch in alternatives(schema, root) if "items" in branch), True)


def standalone(schema: object, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    part = schema if isinstance(schema, Mapping) else resolved(schema, root)
    moved: Schema = _moved(part)
    return part if part is root or moved == part else {**moved, "$defs": {"root": _moved(root)}}


def without(schema: Any, unwanted: frozenset[str]) -> Any:
    """Leave out keywords with a string for a value, which a property of the same name never has."""
    if isinstance(schema, Mapping):
        kept = (item for item in schema.items() if not (item[0] in unwanted and isinstance(item[1], str)))
        return {key: without(value, unwanted) for key, value in kept}
    return [without(item, unwanted) for item in schema] if isinstance(schema, list) else schema


def outline(schema: Schema) -> Schema:
    """Only the names of the properties, their types, and which are required."""
    properties, required, _ = members(schema, schema)
    types = {name: sorted(types_of(part, schema) & ALL_TYPES) for name, part in properties.items()}
    loose = {
        name: {"type": kinds} if 0 < len(kinds) < len(ALL_TYPES) else {} for name, kinds in types.items()
    }
    return {"properties": loose, "required": sorted(required)} if loose else {}


def flattened(schema: Schema) -> Schema:
    """For templates that trip over it: each property has one type, and the rest in its description."""
    properties, required, _ = members(schema, schema)
    flat: dict[str, dict[str, Any]] = {}
    for name, given in properties.items():
        part = dict(resolved(given, schema))
        kind = part.pop("type") if isinstance(part.get("type"), str) else None
        words = [str(part.pop("description", "")), json.dumps(part, ensure_ascii=False) if part else ""]
        kinds = sorted(types_of(given, schema) - {"null"})
        flat[name] = {
            "type": kind or (kinds[-1] if kinds else "string"),
            "description": " ".join(words).strip(),
        }
        flat[name] |= {"additionalProperties": {}} if flat[name]["type"] == "object" else {}
    return {"type": "object", "properties": flat, "required": sorted(required)}


def _values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def target_of(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: object = root
    for step in reference.split("/")[1:]:
        if isinstance(node, list):
            index = int(step) if step.isdecimal() and len(step) < 10 else len(node)
            node = {step: node[index]} if index < len(node) else None
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_moved, node))
    if not isinstance(node, Mapping):
        return node
    moved = {key: _moved(value) for key, value in node.items() if key != "$id" or not isinstance(value, str)}
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
