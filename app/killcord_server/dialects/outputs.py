"""The ways in which a client can ask for an answer of a certain shape."""

from collections.abc import Iterator

import msgspec

from killcord import JsonObject, JsonSchema, OneOf, Output, Regex
from killcord_server.dialects.base import JSON, decode_object, read_as, refusal, unsupported_type

_LONGEST_TEXT = 2**20  # of a schema in a string: the library's limit, with room for whitespace


class _WithSchema(msgspec.Struct):
    schema: JSON | None = None


class _Format(_WithSchema, kw_only=True):
    type: str
    json_schema: _WithSchema | None = None


class _Structured(msgspec.Struct):
    json: JSON | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class OutputFields(msgspec.Struct, kw_only=True):
    response_format: JSON | None = None
    json_schema: JSON | None = None
    guided_json: JSON | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    structured_outputs: _Structured = msgspec.field(default_factory=_Structured)

    def outputs(self) -> Iterator[tuple[str, Output | None]]:
        """Each with the name of its field."""
        yield "response_format", read_format(self.response_format, "response_format")
        yield from _guided("guided_", self.guided_json, self.guided_regex, self.guided_choice)
        if self.json_schema is not None:
            yield "json_schema", JsonSchema(self.json_schema)
        structured = self.structured_outputs
        yield from _guided("structured_outputs.", structured.json, structured.regex, structured.choice)
        if structured.json_object:
            yield "structured_outputs.json_object", JsonObject()
        for name in ("grammar", "structural_tag"):
            if getattr(structured, name):
                raise refusal(f"structured_outputs.{name}", "is not supported")


def read_format(given: JSON | None, place: str) -> Output | None:
    """Chat completions nest the schema under `json_schema`. The other APIs have it beside the type."""
    if given is None:
        return None
    asked = read_as(given, _Format, place)
    if asked.type == "text":
        return None
    if asked.type not in ("json_schema", "json_object"):
        raise unsupported_type(place, asked.type)
    schema = (asked.json_schema or asked).schema
    if schema is None and asked.type == "json_schema":
        raise refusal(place, "has no schema")
    return JsonObject() if schema is None else JsonSchema(schema)


def _guided(
    prefix: str, schema: JSON | str | None, regex: str | None, choice: list[str] | None
) -> Iterator[tuple[str, Output]]:
    if isinstance(schema, str):
        if len(schema) > _LONGEST_TEXT:
            raise refusal(prefix + "json", f"has {len(schema)} characters; the limit is {_LONGEST_TEXT}")
        try:
            schema = decode_object(schema)
        except (msgspec.DecodeError, RecursionError) as error:
            raise refusal(prefix + "json", f"is not a JSON object: {error}") from None
    if schema is not None:
        yield prefix + "json", JsonSchema(schema)
    if regex is not None:
        yield prefix + "regex", Regex(regex)
    if choice is not None:
        yield prefix + "choice", OneOf(choice)
