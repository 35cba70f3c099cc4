"""The ways in which a call can begin, and how much of each commits a reply to a call."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from killcord.parsing.formats import ATOM, FIELDS, MARKER, NAME, TEXT, Format, Spelling, Tags
from killcord.parsing.scanning import Pattern

_JSON_HEAD = re.compile(rf'(?s)(.*)\{{\s*("\w+":\s*"{NAME}"),\s*("\w+":\s*)')
_FIELD = re.compile(f"[{''.join(FIELDS)}]")


class Opening(NamedTuple):
    spelling: Spelling
    text: str  # up to the arguments
    trigger: str  # the start of the text. Empty if only an offered name tells it from prose.
    place: Literal["anywhere", "message", "call"]  # or only as a message begins, or after a call

    @property
    def ends_reasoning(self) -> bool:
        """A marker there may only be spoken of. A call shows by an offered name, with arguments to come."""
        is_named = NAME in self.text and self.spelling.has_arguments
        return is_named and bool(self.trigger) and self.place == "anywhere"


def openings(format_: Format) -> list[Opening]:
    found = []
    aside_end = format_.aside.partition(TEXT)[2]
    for spelling in _spellings(format_):
        text = spelling.before + spelling.head
        trigger = _trigger(format_, text)
        if is_marked(text) or not format_.answer:
            found.append(Opening(spelling, text, trigger, "anywhere"))
        else:
            found.append(Opening(spelling, text, trigger, "message"))
            if aside_end.strip() and not is_marked(aside_end):
                found.append(Opening(spelling, aside_end + text, "", "anywhere"))
        if spelling.between is not None:
            text = spelling.between + spelling.head
            if spelling.before:
                trigger = _unlike(text, spelling.after + format_.closing)
            else:
                trigger = trigger and spelling.between + trigger
            found.append(Opening(spelling, text, trigger, "call"))
    return found


def is_marked(text: str) -> bool:
    """Whether it begins as no prose does."""
    fixed = _FIELD.split(text)[0].lstrip()
    return fixed.startswith("<") or bool(MARKER.search(fixed))


def beginnings(text: str) -> list[str]:
    """The longest first. A model may end its turn at any marker that the template writes after it."""
    cuts = {len(text), *(edge for marker in MARKER.finditer(text) for edge in marker.span())}
    return list(dict.fromkeys(filter(None, (text[:cut].rstrip() for cut in sorted(cuts, reverse=True)))))


def _spellings(format_: Format) -> list[Spelling]:
    """With the slips that models of every family make."""
    own = format_.strays if format_.recipient else (*format_.spellings, *format_.strays)
    return list(dict.fromkeys([*own, *_slips(format_)]))


def _slips(format_: Format) -> Iterator[Spelling]:
    usual = format_.usual
    if isinstance(format_.arguments, Tags):
        outer = MARKER.match(usual.head)
        inner = usual.head[outer.end() :].lstrip() if outer else ""
        if not usual.before and inner.startswith("<") and not MARKER.match(inner):
            yield replace(usual, head=inner)
        return
    parts, tail = _JSON_HEAD.fullmatch(usual.head), min(usual.tails, key=len).lstrip()
    if not parts or not tail.startswith("}"):
        return
    outside, name, arguments = parts.groups()
    body = usual.head.removeprefix(outside)
    shapes = [usual]
    if not is_marked(usual.before + outside):
        yield replace(usual, head=f'{outside}{{"type": "function", {name}, {arguments}')
    elif not usual.before and NAME not in outside:
        shapes.append(Spelling(body, ("}",), f"{outside}[", ", ", f"]{tail[1:]}"))
    elif usual.before.rstrip().endswith("[") and usual.after.lstrip().startswith("]"):
        before, after = usual.before.rstrip()[:-1], usual.after.lstrip()[1:]
        shapes.append(Spelling(body, usual.tails, before, None, after))
    for shape in shapes:
        start, end = shape.head.removesuffix(body), min(shape.tails, key=len)
        yield shape
        if is_marked(usual.before + outside):
            yield replace(shape, head=f"{start}{{{name}{end}", tails=("",), has_arguments=False)
            if NAME not in start:
                yield replace(shape, head=f"{start}{{{arguments}", tails=(f", {name}{end}",))


def _trigger(format_: Format, text: str) -> str:
    if format_.recipient:
        return "".join(text.partition(format_.recipient)[:2])
    unnamed = text.rpartition(NAME)[0] if NAME in text else text
    for marker in MARKER.finditer(unnamed):
        start = Pattern(unnamed[: marker.end()]).whole
        if not any(map(start.match, [*format_.prose_parts, format_.usual.after])):
            return unnamed[: marker.end()]
    return unnamed.rstrip() if unnamed.lstrip().startswith("<") else ""


def _unlike(text: str, other: str) -> str:
    """Its shortest start with which the other does not begin."""
    other = "".join(other.split())
    for atom in ATOM.finditer(_FIELD.split(text)[0]):
        if not other.startswith("".join(text[: atom.end()].split())):
            return text[: atom.end()]
    return ""
