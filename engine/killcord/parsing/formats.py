"""How each family of models writes its reasoning and its calls. The parser and the grammars both follow this.

Strings are as the models were trained to write them. The parser is lenient about their whitespace.
NAME, ID and KEY stand for a tool's name, a call's id and a parameter's name, and TEXT for prose.
"""
# ruff: noqa: RUF001

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_MARKER = re.compile(r"<[^<>=\s]+>|\[[A-Z_]+\]")


@dataclass(frozen=True, slots=True)
class Literals:
    """Arguments as one object, in JSON or something like it."""

    brackets: str = "{}"
    assign: str = ": "
    comma: str = ", "
    bare_keys: bool = False
    quote: str = ""  # a marker around strings, within which nothing is escaped. It makes all keys bare.


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments one by one between tags. Strings have no quotes, so only the schema tells "1" from 1."""

    open: str
    close: str


@dataclass(frozen=True, slots=True)
class Thinking:
    open: str = "<think>\n"
    close: str = "\n</think>\n\n"


@dataclass(frozen=True, slots=True)
class Format:
    """Calls are: `before`, then for each a head, arguments and a tail with `between` them, then `after`.

    Of several heads or tails, the first is the usual one.
    """

    name: str
    signs: tuple[str, ...]  # all found in the family's templates
    heads: tuple[str, ...]
    arguments: Literals | Tags = Literals()
    tails: tuple[str, ...] = ("",)
    before: str = ""
    between: str | None = ""  # None if a turn has one call at most
    after: str = ""
    without_arguments: str = ""  # a whole call, if it can be written so
    triggers: tuple[str, ...] = ()  # what commits a reply to a call, if not its first marker
    thinking: Thinking | None = Thinking()
    answer: str = ""  # opens the answer
    aside: str = "TEXT"  # prose before a call
    efforts: Mapping[str, str] = field(default_factory=dict)  # levels that the template has other names for
    id_length: int | None = None  # if the template insists on so many letters and digits

    @property
    def call_triggers(self) -> tuple[str, ...]:
        """Empty if calls are bare JSON, which only a known tool's name tells from prose."""
        marker = _MARKER.match(self.before + self.heads[0])
        return self.triggers or ((marker[0],) if marker else ())

    @property
    def spelling(self) -> str:
        """All that the format writes, in which to look for markers."""
        syntax = self.arguments
        parts = [*self.heads, *self.tails, self.before, self.after, self.answer, self.aside]
        parts += (syntax.open, syntax.close) if isinstance(syntax, Tags) else (syntax.quote,)
        parts += (self.thinking.open, self.thinking.close) if self.thinking else ()
        return "\n".join(parts)


_HERMES = Format(
    "Hermes",
    signs=("<tool_call>",),
    heads=('<tool_call>\n{"name": "NAME", "arguments": ',),
    tails=("}\n</tool_call>", "}", "</tool_call>"),
    between="\n",
    without_arguments='<tool_call>\n{"name": "NAME"}\n</tool_call>',
)
_MISTRAL = Format(
    "Mistral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    heads=("[TOOL_CALLS]NAME[ARGS]",),
    thinking=Thinking("[THINK]", "[/THINK]"),
    id_length=9,
)
_DEEPSEEK = Format(
    "DeepSeek",
    signs=("<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"),
    before="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
    tails=("<｜tool▁call▁end｜>",),
    after="<｜tool▁calls▁end｜>",
    thinking=Thinking("<think>", "</think>"),
)
_NEXT_MESSAGE = "<|end|><|start|>assistant"

# For templates that know nothing of tools. Most models have met Hermes' format in their training.
GENERIC = replace(_HERMES, name="generic", signs=())

# The first whose signs fit is taken.
FORMATS = (
    Format(
        "Qwen XML",
        signs=("<function=", "<parameter="),
        heads=("<tool_call>\n<function=NAME>\n", "<function=NAME>\n"),
        arguments=Tags("<parameter=KEY>\n", "\n</parameter>\n"),
        tails=("</function>\n</tool_call>", "</function>"),
        between="\n",
        triggers=("<tool_call>", "<function="),
    ),
    Format(
        "GLM",
        signs=("<arg_key>",),
        heads=("<tool_call>NAME",),
        arguments=Tags("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"),
        tails=("</tool_call>",),
        thinking=Thinking("<think>", "</think>"),
    ),
    Format(
        "Harmony",
        signs=("<|channel|>", "<|message|>"),
        heads=tuple(
            f"{address}{kind}<|message|>"
            for address in (
                "<|channel|>commentary to=functions.NAME",
                " to=functions.NAME<|channel|>commentary",
                "<|channel|>analysis to=functions.NAME",
            )
            for kind in (" <|constrain|>json", " json", "")
        ),
        between=None,
        triggers=("to=functions.",),
        thinking=Thinking("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        answer="<|channel|>final<|message|>",
        aside=f"<|channel|>commentary<|message|>TEXT{_NEXT_MESSAGE}",
        efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    ),
    Format(
        "Gemma 4",
        signs=("<|tool_call>",),
        heads=("<|tool_call>call:NAME",),
        arguments=Literals(assign=":", comma=",", bare_keys=True, quote='<|"|>'),
        tails=("<tool_call|>",),
        thinking=Thinking("<|channel>thought\n", "\n<channel|>"),
    ),
    replace(
        _DEEPSEEK,
        name="DeepSeek R1",
        signs=(*_DEEPSEEK.signs, "```json"),
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",),
        tails=("\n```<｜tool▁call▁end｜>",),
        between="\n",
    ),
    _DEEPSEEK,
    Format(
        "LFM2",
        signs=("List of tools: ",),
        before="<|tool_call_start|>[",
        heads=("NAME",),
        arguments=Literals(brackets="()", assign="=", bare_keys=True),
        between=", ",
        after="]<|tool_call_end|>",
    ),
    replace(
        _MISTRAL,
        name="Mistral with ids",
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        heads=("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]", *_MISTRAL.heads),
    ),
    _MISTRAL,
    _HERMES,
    Format(
        "Llama 3",
        signs=("<|start_header_id|>", "ipython"),
        heads=('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
        tails=("}",),
        between=None,
    ),
)


def format_of(template: str) -> Format:
    found = next((entry for entry in FORMATS if all(sign in template for sign in entry.signs)), GENERIC)
    reasons = found.thinking and found.thinking.close.strip().partition("><")[0] in template
    return found if reasons else replace(found, thinking=None)
