"""The rules for calls, around their arguments.

llguidance's lexer is greedy and never backs up. So no lexeme may be whole where another goes on without it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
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
        return either(
            [
                f"{self._exact(same, same[0].before, lead)} {self._rest(same)}"
                for same in _by_section(self._format.spellings)
            ]
        )

    def in_reasoning(self) -> list[str]:
        """A rule for each way in which the parser would see calls begin there."""
        rules = []
        ways = [way for way in openings(self._format) if way.ends_reasoning]
        for trigger in dict.fromkeys(way.trigger for way in ways):
            thought = self._rules.text_through(" ".join(loosely(trigger)[1:]))
            rests = {way.spelling: way.text.removeprefix(trigger) for way in ways if way.trigger == trigger}
            for same in _by_section(rests):
                rules.append(
                    f"{thought} {self._loose([(one, rests[one]) for one in same])} {self._rest(same)}"
                )
        return rules

    def _rest(self, spellings: Sequence[Spelling]) -> str:
        usual = spellings[0]
        if not self._parallel or usual.between is None:
            return literal(usual.after)
        ends = either([*map(literal, beginnings(usual.after + self._format.closing)), ""])
        more = self._exact([one for one in spellings if one.tails == usual.tails], usual.between)
        end = self._rules.terminal(f"{ends} {SOME_SPACE}?")
        return self._rules.rule(f"{more}* {end}")

    def _exact(self, spellings: Sequence[Spelling], before: str, lead: str | None = None) -> str:
        def tail(text: str, name: str) -> str:
            if isinstance(self._format.arguments, Tags):  # whose templates space an empty call otherwise
                return self._terminal([f"{SOME_SPACE}?", *exactly(text.lstrip(), name)] if text else [])
            return self._terminal(exactly(text, name))

        def head(text: str, name: str) -> str:
            # Cut as JSON is, or the lexer could not turn to an answer in JSON.
            if text.startswith("{") and not lead:
                return " ".join(self._terminal(exactly(part, name)) for part in _JSON_TOKEN.findall(text))
            leads = "" if lead is None else either([NEWLINES, literal(lead), ""])
            return self._terminal([leads, *exactly(text, name)])

        options = [
            f"{either([head(before + one.head, name) for one in spellings])} {arguments.rule} "
            + either([tail(text, name) for text in spellings[0].tails])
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


def _by_section(spellings: Iterable[Spelling]) -> list[list[Spelling]]:
    """Those that can stand in one run of calls."""
    groups: dict[tuple[str, str | None, str], list[Spelling]] = {}
    for one in spellings:
        groups.setdefault((one.before, one.between, one.after), []).append(one)
    return list(groups.values())
