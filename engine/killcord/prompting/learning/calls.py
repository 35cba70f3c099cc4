"""How a template writes calls. What stands between the probes' names, keys and values is its syntax."""

import re
from dataclasses import replace

from killcord.parsing.formats import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    TEXT,
    WORD,
    Format,
    Literals,
    Spelling,
    Tags,
)
from killcord.parsing.scanning import Pattern
from killcord.prompting.learning.samples import (
    KEYS,
    VALUES,
    Samples,
    common_end,
    common_start,
    past_empty_reasoning,
)
from killcord.prompting.rendering import CALLS, PROSE

_FIRST, _SECOND = dict(zip(KEYS[:2], VALUES, strict=False)), {KEYS[2]: VALUES[2]}
_PARTS = re.compile(
    "(?s)(.*?){}(.*?){}(.*?){}.*?{}(?:(.*?){}.*?{})?(.*)".format(*sum(zip(KEYS, VALUES, strict=True), ()))
)
_NUMBER = re.compile(rf"({MARKER.pattern})|(?<!\w)[0-9]+(?!\w)")
_ASSIGNMENT = re.compile(rf"""(["']?)(\s*[:=]\s*)(["']|{MARKER.pattern})""")
_OPTIONAL_ID = re.compile(rf',\s*"\w+":\s*"{ID}"|"\w+":\s*"{ID}",\s*|(?<={NAME})(?:{MARKER.pattern}){ID}')


class Unlearnable(Exception):
    """The template writes calls in no way that a format can describe."""


def writes_calls(samples: Samples) -> bool:
    return CALLS[0].name in samples.turn(_FIRST)


def with_calls(format_: Format, samples: Samples) -> Format:
    text = samples.turn(_FIRST, _SECOND)
    text = past_empty_reasoning(text if VALUES[2] in text else samples.turn(_FIRST), format_.thinking)
    calls = text.removeprefix(format_.answer).lstrip()
    if not (parts := _PARTS.fullmatch(_with_fields(calls))):
        raise Unlearnable("its calls lack their arguments")
    start, assignment, comma, middle, end = (
        re.sub("|".join(KEYS), KEY, part or "") for part in parts.groups()
    )
    arguments, opening, closing = _literals(start, assignment, comma, end) or _tags(
        start, assignment, comma, end
    )
    start, end = start.removesuffix(opening), end.removeprefix(closing)
    if parts[4] is None:
        head, between, tail = start, None, end.removesuffix(common_end(end, format_.ending))
    else:
        middle = middle.removeprefix(closing).removesuffix(opening)
        head = common_end(start, middle)
        tail = common_start(middle.removesuffix(head), end)
        between = middle.removesuffix(head).removeprefix(tail)
    if NAME not in head + tail:
        raise Unlearnable("its calls lack their names")
    if not (format_.answer + start).replace(NAME, "").strip().strip("("):
        raise Unlearnable("nothing tells its calls from prose")
    after = end.removeprefix(tail)
    turn_end = common_end(after, format_.ending)
    # Some templates write an id only into the turns that have been answered.
    with_id = f', "id": "{ID}"}}' if tail == "}" and start != head else tail
    tails = tuple(dict.fromkeys([tail, _OPTIONAL_ID.sub("", tail), with_id]))
    spellings = tuple(
        Spelling(one, tails, start.removesuffix(head), between, after.removesuffix(turn_end))
        for one in dict.fromkeys([head, _OPTIONAL_ID.sub("", head)])
    )
    arguments = _with_habits(arguments, samples)
    format_ = replace(format_, spellings=spellings, arguments=arguments, closing=turn_end)
    return replace(
        format_, name=_name(format_), lead=text.removesuffix(calls), aside=_aside(format_, samples)
    )


def _with_fields(text: str) -> str:
    for call in CALLS:
        text = text.replace(call.name, NAME).replace(call.id, ID)
    return _NUMBER.sub(lambda found: found[1] or INDEX, text)


def _literals(start: str, assignment: str, comma: str, end: str) -> tuple[Literals, str, str] | None:
    """Also what stands before the first key and after the last value."""
    if not (parts := _ASSIGNMENT.fullmatch(assignment)):
        return None
    key_quote, assign, quote = parts.groups()
    opening = re.search(rf"([{{(])\s*{key_quote}\Z", start)
    closing = re.match(rf"{re.escape(quote)}\s*([}})])", end)
    separator = comma.removeprefix(quote).removesuffix(key_quote)
    if not opening or not closing or separator.strip() != ",":
        return None
    marker = quote if len(quote) > 1 else ""
    return Literals(opening[1] + closing[1], assign, separator, not key_quote, marker), opening[0], closing[0]


def _tags(start: str, assignment: str, comma: str, end: str) -> tuple[Tags, str, str]:
    opening = common_end(start, comma)
    if not comma.removesuffix(opening).strip():  # The head ends as a value does.
        opening = comma.removeprefix(common_start(comma, end))
    close = common_start(comma.removesuffix(opening), end)
    if not (close.strip() and assignment.strip()):
        raise Unlearnable("nothing marks where its arguments begin and end")
    separator = comma.removesuffix(opening).removeprefix(close)
    return Tags(opening + KEY + assignment, close, separator), opening, close


def _with_habits(syntax: Literals | Tags, samples: Samples) -> Literals | Tags:
    """What only other values show."""
    key, other = KEYS[:2]

    def before(value: object, sought: str) -> str:
        return samples.turn({key: value}).partition(key)[2].partition(sought)[0]

    mixed = samples.turn({other: [VALUES[0]], key: VALUES[1]})
    syntax = replace(syntax, python=f"'{VALUES[0]}'" in mixed, sorts=mixed.find(key) < mixed.find(other))
    if isinstance(syntax, Literals):
        return syntax
    opening, _, for_string = syntax.open.partition(KEY)
    for_number = before(7654321, "7654321")
    if for_number.strip() != for_string.strip() and len(for_number) < len(for_string) + 16:
        start = common_start(for_string, for_number)
        end = common_end(for_string.removeprefix(start), for_number.removeprefix(start))
        string, number = (text.removeprefix(start).removesuffix(end) for text in (for_string, for_number))
        syntax = replace(syntax, open=opening + KEY + start + WORD + end, words=(string, number))
    special = f"{VALUES[0]}<&\n{VALUES[1]}"
    wrapper = before(special, VALUES[0]).removeprefix(for_string)
    if wrapper:
        close = syntax.close.partition(KEY)[0]
        end = samples.turn({key: special}).partition(VALUES[1])[2].partition(close)[0]
        syntax = replace(syntax, wrapper=(wrapper, end))
    item = Pattern(syntax.open).whole.match(before([VALUES[0]], VALUES[0]).removeprefix(for_string))
    return replace(syntax, item=item["key"] if item else "")


def _aside(format_: Format, samples: Samples) -> str:
    if not format_.answer:
        return TEXT
    usual, thinking = format_.usual, format_.thinking
    before, has_prose, rest = _with_fields(samples.turn(_FIRST, prose=PROSE)).partition(PROSE)
    before = past_empty_reasoning(before, thinking)
    if has_prose and before and (at := rest.find(usual.before + usual.head)) >= 0:
        return before + TEXT + rest[:at]
    ending = (
        thinking.close if thinking and format_.is_series else format_.ending.removesuffix(format_.closing)
    )
    return format_.answer + TEXT + ending


def _name(format_: Format) -> str:
    syntax, text = format_.arguments, format_.usual.before + format_.usual.head
    if isinstance(syntax, Tags):
        kind = "tags"
    else:
        kind = "Python" if syntax.brackets == "()" else "literals" if syntax.bare_keys else "JSON"
    prose = "".join(format_.prose_parts)
    marker = next((marker for marker in MARKER.findall(text) if marker not in prose), None)
    return f"{kind} after {marker}" if marker else kind
