"""The rules for calls, around their arguments.

llguidance's lexer is greedy and never backs up. So no lexeme may be whole where another goes on without it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from killcord.grammar.lark import ANY_TEXT, NEWLINES, SOME_SPACE, Rules, either, exactly, literal, loosely
from killcord.parsing.formats import NAME, Format, Spelling, Tags
from killcord.parsing.openings import beginnings, openings

_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)
_NAMESPACE = re.compile(rf"[a-z]+\.(?={NAME}[^{NAME}]*\Z)")


class Arguments(NamedTuple):
    rule: str
    may_be_empty: bool


class CallRules:
    def __init__(self, rules: Rules, format_: Format, tools: Mapping[str, Arguments], parallel: bool) -> None:
        self._rules = rules
        self._format = format_
        self._tools = tools
        self._parallel = parallel

    def begun(self) -> str:
        """One call that the model began by itself, in any spelling. The parser tells when it is over."""
        return f"{self._loose([(way.spelling, way.text) for way in openings(self._format)])} {ANY_TEXT}"

    def at_once(self, lead: str) -> str:
        """The family's own spellings to the letter, so that most of a call needs no sampling."""
        first = self._exact([one.before + one.head for one in self._format.spellings], lead)
        return f"{first} {self._rest()}"

    def in_reasoning(self) -> list[str]:
        """A rule for each way in which the parser would see calls begin there."""
        rests: dict[str, list[tuple[Spelling, str]]] = {}
        for spelling, text, trigger, place in openings(self._format):
            if trigger and place == "anywhere":
                same = rests.setdefault(trigger, [])
                if not same or spelling.before == same[0][0].before:
                    same.append((spelling, text.removeprefix(trigger)))
        return [
            f"{self._rules.text_through(' '.join(loosely(trigger)[1:]))} {self._loose(ways)} {self._rest()}"
            for trigger, ways in rests.items()
        ]

    def _rest(self) -> str:
        format_, usual = self._format, self._format.usual
        if not self._parallel or usual.between is None:
            return literal(usual.after)
        ends = either([*map(literal, beginnings(usual.after + format_.closing)), ""])
        more = self._exact([usual.between + one.head for one in format_.spellings])
        end = self._rules.terminal(f"{ends} {SOME_SPACE}?")
        return self._rules.rule(f"{more}* {end}")

    def _exact(self, heads: Sequence[str], lead: str | None = None) -> str:
        def tail(text: str, name: str) -> str:
            if isinstance(self._format.arguments, Tags):  # whose templates space an empty call otherwise
                return self._terminal([f"{SOME_SPACE}?", *exactly(text.lstrip(), name)] if text else [])
            return self._terminal(exactly(text, name))

        def head(text: str, name: str) -> str:
            if (
                text.startswith("{") and not lead
            ):  # Cut as JSON is, or the lexer could not turn to an answer in JSON.
                return " ".join(self._terminal(exactly(part, name)) for part in _JSON_TOKEN.findall(text))
            leads = "" if lead is None else either([NEWLINES, literal(lead), ""])
            return self._terminal([leads, *exactly(text, name)])

        options = [
            f"{either([head(text, name) for text in heads])} {arguments.rule} "
            + either([tail(text, name) for text in self._format.usual.tails])
            for name, arguments in self._tools.items()
        ]
        return self._rules.rule(either(options))

    def _loose(self, ways: Sequence[tuple[Spelling, str]]) -> str:
        """What precedes the name is a lexeme that all tools share, so that many tools cost little."""
        is_tags = isinstance(self._format.arguments, Tags)
        groups: dict[tuple[str, tuple[str, ...], bool], tuple[list[str], list[str]]] = {}
        for spelling, text in ways:
            pieces = loosely(_NAMESPACE.sub("", text), keeps_name=True)
            pieces += [f"{SOME_SPACE}?"] if spelling.has_arguments and not is_tags else []
            at = pieces.index(NAME) if NAME in pieces else len(pieces)
            key = self._terminal(pieces[at + 1 :]), spelling.tails, spelling.has_arguments
            starts, namespaces = groups.setdefault(key, ([], []))
            starts.append(" ".join(pieces[:at]))
            namespaces += ("".join(_NAMESPACE.findall(text)),) if NAME in text else ()
        options = []
        for (middle, tails, has_arguments), (starts, namespaces) in groups.items():
            calls = [
                f"{either([literal(space + name) for space in namespaces])} {middle} "
                f"{arguments.rule if has_arguments else ''} "
                + either([self._terminal(loosely(tail, name)) for tail in tails])
                for name, arguments in self._tools.items()
                if has_arguments or arguments.may_be_empty
            ]
            options += (
                [f"{self._terminal([either(starts)])} {self._rules.rule(either(calls))}"] if calls else []
            )
        return self._rules.rule(either(options))

    def _terminal(self, pieces: Sequence[str]) -> str:
        return self._rules.terminal(" ".join(pieces)) if any(pieces) else ""
