"""How a family of models writes its reasoning and its calls. The parser and the grammars both follow this.

Strings are as the models were trained to write them, with a placeholder for each part that varies.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from killcord.values.tools import NAME_PATTERN

# Unicode's noncharacters, which no template writes.
NAME, ID, INDEX, KEY, WORD, EXTRAS, TEXT = map(chr, range(0xFDD0, 0xFDD7))
# What each stands for, in a syntax that Python and llguidance read alike. TEXT is any prose.
FIELDS = {
    NAME: NAME_PATTERN,
    ID: r"[a-zA-Z0-9_-]{1,64}",
    INDEX: r"[0-9]{1,6}",
    KEY: r"[^<>\n/][^<>\n]{0,255}",
    WORD: r"[a-zA-Z]{0,16}",
    EXTRAS: r"(?:(?: |<\|channel\|>|<\|constrain\|>)[a-zA-Z]{0,16}){0,6}",  # in one of Harmony's headers
}
MARKER = re.compile(rf"<[^<>=\s{NAME}-{TEXT}]+>|\[/?[A-Z][A-Z_ ]+\]")
ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.DOTALL)


def filled(spelling: str, values: Mapping[str, str]) -> str:
    return spelling.translate(str.maketrans(dict(values)))


@dataclass(frozen=True, slots=True)
class Literals:
    """Arguments as one object, in JSON or something like it."""

    brackets: str = "{}"
    assign: str = ": "
    comma: str = ", "
    bare_keys: bool = False
    quote: str = ""  # a marker around strings, within which nothing is escaped. It makes all keys bare.
    python: bool = False  # values are written as Python does
    sorts: bool = False  # its keys


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments one by one between tags. Strings have no quotes, so only the schema tells "1" from 1."""

    open: str
    close: str
    comma: str = ""
    words: tuple[str, str] = ("", "")  # the WORD in `open`, for a string and for a number
    wrapper: tuple[str, str] = ("", "")  # around a string that has special characters
    item: str = ""  # the key of a list's items, if lists and objects are tags too
    python: bool = False
    sorts: bool = False


@dataclass(frozen=True, slots=True)
class Thinking:
    open: str = "<think>\n"
    close: str = "\n</think>\n\n"


@dataclass(frozen=True, slots=True)
class Spelling:
    """Calls are: `before`, then for each a head, arguments and a tail with `between` them, then `after`.

    The tool's name is the last NAME in the head, or else in the tail. The first tail is the usual one.
    """

    head: str
    tails: tuple[str, ...] = ("",)
    before: str = ""
    between: str | None = ""  # None if a turn has one call at most
    after: str = ""
    has_arguments: bool = True


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    spellings: tuple[Spelling, ...]  # the usual one first
    arguments: Literals | Tags = Literals()
    strays: tuple[Spelling, ...] = ()  # what its models also write, besides the slips that all make
    recipient: str = ""  # commits a header to a call, where no marker does
    lead: str = ""  # before the calls of a turn that has no prose
    thinking: Thinking | None = None
    answer: str = ""  # opens the answer
    other_answers: tuple[str, ...] = ()
    aside: str = TEXT  # prose before a call
    ending: str = ""  # between the answer and the end of the turn
    closing: str = ""  # between the calls and the end of the turn
    is_series: bool = False  # of messages, so that every prompt ends as reasoning does
    efforts: Mapping[str, str] = field(default_factory=dict)  # levels that the template has other names for
    id_length: int | None = None  # if the template insists on so many letters and digits

    @property
    def usual(self) -> Spelling:
        return self.spellings[0]

    @property
    def prose_parts(self) -> list[str]:
        """What it writes around reasoning and answers."""
        thinking = (self.thinking.open, self.thinking.close) if self.thinking else ()
        parts = (*thinking, self.answer, *self.other_answers, *self.aside.split(TEXT), self.ending)
        return [part for part in dict.fromkeys(parts) if part.strip()]

    @property
    def written(self) -> str:
        """All that it writes, in which to look for markers."""
        syntax, parts = self.arguments, [*self.prose_parts, self.closing]
        for one in (*self.spellings, *self.strays):
            parts += (one.before, one.head, *one.tails, one.between or "", one.after)
        parts += (syntax.open, syntax.close) if isinstance(syntax, Tags) else (syntax.quote,)
        return "\n".join(parts)
