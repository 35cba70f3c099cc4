"""Writes grammars in llguidance's dialect of Lark."""

import json
import re

import msgspec
from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from killcord.grammar.narrowing import narrowed
from killcord.parsing.formats import FIELDS, NAME
from killcord.parsing.scanning import between_gaps
from killcord.parsing.schemas import Schema

_encode = msgspec.json.Encoder(decimal_format="number").encode
ANY_TEXT = "/(?s:.*)/"
_SPACE = r"[ \t\r\n]{1,32}"  # as much as the parser takes, and too little to loop on
SOME_SPACE = f"/{_SPACE}/"
NEWLINES = r"/\n{1,3}/"
_FIELD = re.compile(f"([{''.join(FIELDS)}])")
# Fixed separators are forced without a step of the model.
_FIXED_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_JSON = {"whitespace_pattern": _SPACE, "json_allow_general_unicode_escapes": True}
_ABOUT_THE_GRAMMAR = re.compile(r"(?m)^at \d+\(\d+\): |^ *\d+ \| .*|^ *\^+$")  # which the caller never saw
# Its limits on compiling stay, for a quick refusal. Those on one token would end replies that take only
# milliseconds for each, so they are a hundred times its own, and the process's allowance comes first.
LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    step_lexer_fuel=20_000_000,
    step_max_items=5_000_000,
    max_lexer_states=25_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class Unenforceable(Exception):
    """A grammar cannot be made of this."""


def complaint(message: str) -> str:
    """llguidance's error, for a user. It panics when a grammar has more symbols than it can number."""
    if message.startswith("panic"):
        return "it is too large"
    return " ".join(_ABOUT_THE_GRAMMAR.sub("", message).split())[:300]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex(pattern: str, in_ascii: str = "dw") -> str:
    return f"/{regex_to_lark(pattern, in_ascii)}/" if pattern else '""'


def either(options: list[str]) -> str:
    filled = [option for option in dict.fromkeys(options) if option.strip()]
    return f"({' | '.join(filled)}){'' if all(map(str.strip, options)) else '?'}" if filled else ""


def exactly(spelling: str, name: str = "") -> list[str]:
    """One of a format's strings, as the pieces of a terminal. Without a `name`, NAME is any."""
    return [
        literal(name)
        if name and part == NAME
        else regex(FIELDS[part], "")
        if part in FIELDS
        else literal(part)
        for part in filter(None, _FIELD.split(spelling))
    ]


def loosely(spelling: str, name: str = "", *, keeps_name: bool = False) -> list[str]:
    """With the whitespace that the parser takes. With `keeps_name`, the last NAME is left as it is."""
    parts = [
        part for gapless in between_gaps(spelling) for part in (" ", *filter(None, _FIELD.split(gapless)))
    ]
    kept = max((at for at, part in enumerate(parts) if keeps_name and part == NAME), default=None)
    return [
        NAME if at == kept else f"{SOME_SPACE}?" if part == " " else exactly(part, name)[0]
        for at, part in enumerate(parts)
    ]


class Rules:
    def __init__(self, prefix: str, *, lenient: bool = False) -> None:
        self.lenient = lenient
        self._prefix = prefix
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def __str__(self) -> str:
        return "".join(self._lines)

    def rule(self, body: str, attributes: str = "") -> str:
        return self._named(self._prefix, attributes, body) if body.strip() else ""

    def terminal(self, body: str) -> str:
        return self._named(self._prefix.upper(), "", body)

    def text_through(self, ending: str) -> str:
        """Any text, up to and with the first `ending`."""
        return self.rule(f"{ANY_TEXT} {ending}", "[lazy]")

    def json(self, schema: Schema, *, any_spacing: bool = False) -> str:
        options = dict(_ANY_JSON if any_spacing else _FIXED_JSON)
        options |= {"lenient": self.lenient, "coerce_one_of": self.lenient}
        given, narrow = (
            "%json " + _encode({**one, "x-guidance": options}).decode() for one in (schema, narrowed(schema))
        )
        # Only the schema as given shows whether the branches of a `oneOf` overlap.
        may_overlap = '"oneOf"' in given and not self.lenient
        refused = may_overlap and LLMatcher.validate_grammar(f"start: {given}", limits=LIMITS)
        return self.rule(given if refused else narrow)

    def in_any_order(self, items: list[tuple[str, bool]], comma: str) -> str:
        """Each at most once, and those that are required for certain. There is a bit for each of up to 64."""
        items = sorted(items, key=lambda item: not item[1])
        rules, required = [self.rule(item) for item, _ in items], sum(needed for _, needed in items)
        rest = f"{self._prefix}_rest_{len(self._lines)}"
        options = [f'"" %if is_ones([0:{required}])' if required else '""']
        options += (f"{comma} {r} {rest}::set_bit({at}) %if bit_clear({at})" for at, r in enumerate(rules))
        self._lines.append(f"{rest}::_: {' | '.join(options)}\n")
        firsts = [f"{rule} {rest}::{1 << at:#x}" for at, rule in enumerate(rules)]
        return self.rule(either([*firsts, *([] if required else [""])]))

    def check(self, start: str) -> None:
        failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {start}\n{self}", limits=LIMITS)
        if failed or (messages and not self.lenient):
            raise Unenforceable(complaint(messages[0]))

    def _named(self, prefix: str, attributes: str, body: str) -> str:
        key = prefix + attributes, body
        if key not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{self._names[key]}{attributes}: {body}\n")
        return self._names[key]
