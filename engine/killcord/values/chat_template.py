"""A model's Jinja chat template, run in a sandbox with the helpers that published templates expect."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from killcord.values.errors import InvalidRequest, ModelError

_PROBE = "killcordprobe"  # one word, which no filter breaks up


class _GenerationTag(Extension):
    """`{% generation %}` marks what a trainer should learn; when rendering it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Messages(list[Any]):
    """Not the template's own list."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates keep queues in lists. Those that they are given are copies."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys; models were trained on neither.
    return json.dumps(value, **{**options, "ensure_ascii": False, "default": _listed})


def _listed(value: object) -> list[Any]:
    if not isinstance(value, Iterator):  # as Jinja's `map` gives
        raise TypeError(f"{type(value).__name__} is no JSON")
    return list(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        constants = {"bos_token": bos_token, "eos_token": eos_token, "raise_exception": _raise_exception}
        try:
            self._template = environment.from_string(source, constants)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "give a working one with --chat-template"
            ) from None

    def render(
        self, messages: Sequence[Mapping[str, Any]], now: datetime, variables: Mapping[str, Any] | None = None
    ) -> str:
        given = {"add_generation_prompt": True, **(variables or {})}
        given |= {"messages": _Messages(messages), "strftime_now": now.strftime}
        try:
            try:
                return self._template.render(given)
            except jinja2.UndefinedError:  # Some want the tools and the date as text, by other names.
                functions = _to_json([tool["function"] for tool in given.get("tools", ())], indent=4)
                return self._template.render({"functions": functions, "datetime": f"{now:%b %d %Y}"} | given)
        except Exception as error:  # A template is foreign code, and can raise anything.
            raise InvalidRequest(
                f"the model's chat template refuses these messages: {error}", "messages"
            ) from None

    def writes_the_question(self) -> bool:
        """In the simplest chat that it takes. If it takes none, this raises the first refusal."""
        question = {"role": "user", "content": _PROBE}
        refusals = []
        for messages in ([question], [{"role": "system", "content": "Be brief."}, question]):
            try:
                return _PROBE in self.render(messages, datetime.min).lower()
            except InvalidRequest as refusal:
                refusals.append(refusal)
        raise refusals[0]


def not_chat_template(source: str) -> str | None:
    if not source.strip():
        return "is empty"
    try:
        if ChatTemplate(source, "<s>", "</s>").writes_the_question():
            return None
    except (ModelError, InvalidRequest) as error:
        return f"cannot write a plain chat: {error}"
    if "{" not in source:
        return f"must be the text of a Jinja template, not a name or a path: {reprlib.repr(source.strip())}"
    return "never writes the user's message"
