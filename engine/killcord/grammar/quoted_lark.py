"""A Lark grammar for some text -> one for that text inside a JSON string, without the quotes."""

import ast
import json
import re

from killcord.grammar.lark import Unenforceable, literal

_ESCAPED = '"\\\n\r\t'
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"(?P<comment>(?://|#).*)|(?P<range>{_STRING}\s*\.\.\s*{_STRING})|(?P<string>{_STRING})(?P<any_case>i\b)?"
    r"|/(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[a-z]*)"
    r"|%import\s+common\s*(?:\.(?P<one>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<several>[\w\s,]+)\))"
    r"|(?P<plain>%ignore|~(?=\s*\d)|\{[\d\s,]+\}|->|[\w\s:|()\[\]?*+!.-])|(?P<other>.)"
)
_REGEX_PART = re.compile(
    r"(?s)(?P<syntax>\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{[\d,]+\}|[()|?*+^$])"
    r"|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\\[pPxu]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\.|."
)
# Those of Lark's common terminals that hold a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def quoted_lark(definition: object) -> str:
    """Only Lark's own syntax passes, so a definition cannot reach into the grammar around it."""
    if not isinstance(definition, str):
        raise Unenforceable("a Lark grammar must be a string")
    return "%lark {\n" + _TOKEN.sub(_translated, definition) + "\n}"


def _translated(token: re.Match[str]) -> str:
    if token["other"]:
        raise Unenforceable(f"its grammar has {token.string[token.start() :][:20]!r}, which is not supported")
    if token["range"]:
        low, high = (_text(end) for end in re.findall(_STRING, token["range"]))
        return _regex(f"[{_spelled(low)}-{_spelled(high)}]", "")
    if token["string"]:
        text = _text(token["string"])
        return _regex(_spelled(text), "i") if token["any_case"] else literal(_escaped(text)) or '""'
    if token["regex"]:
        return _regex(token["regex"], token["flags"])
    if names := token["one"] or token["several"]:
        return "\n".join(_imported(name, token["alias"] or name) for name in re.findall(r"\w+", names))
    return token["plain"] or ""


def _imported(name: str, alias: str) -> str:
    return f"{alias}: {_regex(_COMMON[name], '')}" if name in _COMMON else f"%import common.{name} -> {alias}"


def _text(string: str) -> str:
    try:
        return str(json.loads(string, strict=False) if "\\x" not in string else ast.literal_eval(string))
    except (ValueError, SyntaxError):
        raise Unenforceable(f"its grammar has a string with an unknown escape: {string[:20]}") from None


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _spelled(text: str) -> str:
    return "".join(f"\\u{ord(one):04x}" if one.isascii() else one for one in text)


def _regex(pattern: str, flags: str) -> str:
    """Each part that takes one character takes it as JSON writes it."""
    dot = "(?s)" if "s" in flags or re.search(r"\(\?[a-zA-Z]*s", pattern) else ""

    def part(found: re.Match[str]) -> str:
        if found["syntax"]:
            return found[0]
        try:
            escapes = [one for one in _ESCAPED if re.fullmatch(dot + found[0], one)]
        except re.error:  # a class that only llguidance knows, such as of letters
            escapes = []
        members = r"\s\S" if found[0] == "." else _spelled(found[0]) if len(found[0]) == 1 else found[0]
        plain = rf'[{members}&&[^"\\\x00-\x1f]]'
        return f"(?:{'|'.join([plain, *(f'(?-i:{_spelled(_escaped(one))})' for one in escapes)])})"

    return f"/{_REGEX_PART.sub(part, pattern)}/{'i' if 'i' in flags else ''}"
