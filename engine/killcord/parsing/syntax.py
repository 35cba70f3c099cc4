"""A format, compiled into the patterns that the parser looks for."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from killcord.parsing.arguments import ArgumentSyntax
from killcord.parsing.formats import MARKER, NAME, TEXT, Format, Spelling
from killcord.parsing.openings import Opening, beginnings, is_marked, openings
from killcord.parsing.scanning import Pattern, Patterns

NOTHING = Patterns(())
_CONTROL = re.compile(r"[|｜]|^\[")  # noqa: RUF001  # What tells a marker from a tag that an answer may hold.


@dataclass(eq=False, slots=True)
class CallHead:
    pattern: Pattern
    trigger: Pattern | None
    is_a_token: bool  # its trigger, so that half of one is mere text
    has_arguments: bool
    tails: Patterns
    following: Patterns = NOTHING  # the next head, or the end of the calls


class Marks(NamedTuple):
    """What to look for in each part of a reply."""

    at_message: Patterns
    in_reasoning: Patterns
    before_output: Patterns  # in reasoning, where a grammar knows only these ways out of it
    in_answer: Patterns
    first_call: Patterns
    strays: Patterns  # markers that mean nothing where they stand
    heads_in_reasoning: tuple[tuple[CallHead, bool], ...]
    heads_in_answer: tuple[tuple[CallHead, bool], ...]


class Syntax:
    def __init__(self, format_: Format, tokens: Collection[str] = (), hidden: Collection[str] = ()) -> None:
        """`tokens` are the vocabulary's markers in the format, of which the `hidden` are never text."""
        self.format = format_
        self.arguments = ArgumentSyntax(format_.arguments)
        thinking = format_.thinking
        aside, _, aside_end = format_.aside.partition(TEXT)
        self.open = _each([thinking.open] if thinking else [])
        self.close = _each([thinking.close if thinking else "", aside_end if is_marked(aside_end) else ""])
        self.answer = _each([format_.answer], exact=not is_marked(format_.answer))
        others = [aside if aside != format_.answer else "", *format_.other_answers]
        self.headers = Patterns(self.open.each + self.answer.each + _each(others).each)
        marked = [
            header for header in self.headers.each if header in self.open.each or is_marked(header.spelling)
        ]

        ways = {way: _head(way, tokens) for way in openings(format_)}
        self.heads = {head.pattern: head for head in ways.values()}
        for way, head in ways.items():
            section = [
                one for one in ways if one.place == "call" and one.spelling.before == way.spelling.before
            ]
            ends = _each(beginnings(way.spelling.after + format_.closing))
            head.following = Patterns((*(ways[one].pattern for one in section), *ends.each))

        markers = dict.fromkeys(MARKER.findall(format_.written))
        of_prose = MARKER.findall("\n".join(format_.prose_parts))
        controls = [*hidden, *(one for one in markers if _CONTROL.search(one) or one in of_prose)]
        # An answer may speak of these, or hold code that looks for them.
        self.plain_tags = {one for one in of_prose if not _CONTROL.search(one) and one not in hidden}
        triggers = {one for way in ways for one in MARKER.findall(way.trigger)}
        of_calls = [*tokens, *(one for one in markers if one.replace("/", "", 1) in triggers)]
        endings = _each(filter(is_marked, beginnings(format_.ending))).each

        def marks(ways: dict[Opening, CallHead], markers: list[str]) -> Marks:
            at_message = [head for way, head in ways.items() if way.place == "message"]
            anywhere = [head for way, head in ways.items() if way.place == "anywhere"]
            thought = [head for way, head in ways.items() if way.ends_reasoning]
            strays = _exactly(markers)
            return Marks(
                Patterns((*self.headers.each, *_patterns(at_message)) if format_.answer else ()),
                Patterns((*self.close.each, *_patterns(thought), *marked, *_exactly(controls).each)),
                Patterns((*self.close.each, *_patterns(thought))),
                Patterns((*_patterns(anywhere), *marked, *self.close.each, *endings, *strays.each)),
                Patterns(_patterns(at_message + anywhere)),
                strays,
                tuple((head, False) for head in thought),
                tuple((head, False) for head in anywhere),
            )

        # By whether the model sees tools. If not, its caller may have asked for calls in their own words.
        self.marks = {False: marks({}, controls), True: marks(ways, controls + of_calls)}


def _head(way: Opening, tokens: Collection[str]) -> CallHead:
    return CallHead(
        Pattern(way.text),
        Pattern(way.trigger) if way.trigger else None,
        any(token in way.trigger for token in tokens),
        way.spelling.has_arguments,
        Patterns.of(*_tails(way.spelling)),
    )


def _tails(spelling: Spelling) -> Iterable[str]:
    """Models forget the last marker, or what comes before it."""
    usual = spelling.tails[0]
    last = [*MARKER.finditer(usual)][-1:]
    parts = [part for marker in last for part in (usual[: marker.start()], marker[0]) if part.strip()]
    return dict.fromkeys([*spelling.tails, *(part for part in parts if NAME in spelling.head + part)])


def _patterns(heads: Iterable[CallHead]) -> list[Pattern]:
    return [head.pattern for head in heads]


def _each(texts: Iterable[str], *, exact: bool = False) -> Patterns:
    return Patterns.of(*dict.fromkeys(filter(str.strip, texts)), exact=exact)


def _exactly(markers: Iterable[str]) -> Patterns:
    return Patterns.of(*sorted(set(markers), key=lambda marker: (-len(marker), marker)), exact=True)
