"""A Lark grammar for some text -> one for that text inside a JSON string, without the quotes.

JSON's escapes all begin alike, so a lexer that never backs up would take the one that ends a line for more
of that line. Each character therefore becomes a lexeme of its own, and each terminal a rule.
"""

import ast
import json
import re

from killcord.grammar.lark import Unenforceable, literal

_ESCAPED = '"\\\n\r\t'
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"(?P<dropped>(?://|#).*|->\s*\w+)|(?P<range>{_STRING}\s*\.\.\s*{_STRING})"
    rf"|(?P<string>{_STRING})(?P<any_case>i\b)?|/(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[a-z]*)"
    r"|%import\s+common\s*(?:\.(?P<one>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<several>[\w\s,]+)\))"
    r"|(?P<ignore>%ignore)|^[ \t]*[?!]?(?P<defined>\w[\w-]*)(?:\.-?\d+)?[ \t]*:"
    r"|(?P<plain>~\s*\d+(?:\s*\.\.\s*\d+)?|\{[\d\s,]+\}|[\s|()\[\]?*+])|(?P<name>\w[\w-]*)|(?P<other>.)",
    re.MULTILINE,
)
_REGEX_PART = re.compile(
    r"(?P<group>\(\?P?<\w+>|\(\?[a-zA-Z]*:)|(?P<dropped>\(\?[a-zA-Z]+\)|[$^])"
    r"|(?P<repeat>\{[\d,]+\}|[?*+])\??|(?P<syntax>[()|])"
    r"|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\\[pPxu]\{[^}]*\}|\\[pP].|\\x..|\\u....|\\.|.",
    re.DOTALL,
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
    parts, imports, ignored, gap = list[str](), list[str](), list[str](), ""
    for token in _TOKEN.finditer(definition):
        if token["other"]:
            raise Unenforceable(
                f"its grammar has {definition[token.start() :][:20]!r}, which is not supported"
            )
        if names := token["one"] or token["several"]:
            imports += (_imported(name, token["alias"] or name) for name in re.findall(r"\w+", names))
        elif token["ignore"]:
            ignored.append(f"ignored-{len(ignored)}")
            parts.append(f"{ignored[-1]}:")
            gap = ""
        elif name := token["defined"]:
            parts.append(f"{_rule(name)}:")
            gap = "" if name.isupper() else " ignored"
        elif token["name"] and not token["name"].isupper():
            parts.append(f" {_rule(token['name'])} ")
        elif terminal := _terminal(token):
            parts.append(f" ({terminal}{gap})")
        else:
            parts.append(token["plain"] or "")
    body = "\n".join([*dict.fromkeys(imports), "".join(parts)])
    if not ignored:
        return f"%lark {{\nstart: {_rule('start')}\n{body.replace(' ignored)', ')')}\n}}"
    return f"%lark {{\nstart: ignored {_rule('start')}\nignored: ({' | '.join(ignored)})*\n{body}\n}}"


def _rule(name: str) -> str:
    return f"{'terminal' if name.isupper() else 'rule'}-{name.lower()}"


def _terminal(token: re.Match[str]) -> str:
    if token["range"]:
        low, high = (_text(end) for end in re.findall(_STRING, token["range"]))
        return _regex(f"[{_spelled(low)}-{_spelled(high)}]", "")
    if token["string"] and token["any_case"]:
        return _regex(_spelled(_text(token["string"])), "i")
    if token["string"]:
        return " ".join(literal(_escaped(one)) for one in _text(token["string"])) or '""'
    if token["regex"]:
        return _regex(token["regex"], token["flags"])
    return _rule(token["name"]) if token["name"] else ""


def _imported(name: str, alias: str) -> str:
    if name in _COMMON:
        return f"{_rule(alias)}: {_regex(_COMMON[name], '')}"
    return f"%import common.{name}\n{_rule(alias)}: {name}"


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
    flags += "".join(re.findall(r"^\(\?([a-zA-Z]+)\)", pattern))
    if "x" in flags or re.search(r"(?<!\\)\(\?[a-zA-Z]+:|.(?<!\\)\(\?[a-zA-Z]+\)", pattern):
        raise Unenforceable("its grammar has a regex with the flag x, or with a flag for only a part")

    def part(found: re.Match[str]) -> str:
        if found.lastgroup:
            return "(" if found["group"] else found["repeat"] or found["syntax"] or ""
        try:
            escapes = [one for one in _ESCAPED if re.fullmatch(found[0], one, re.DOTALL * ("s" in flags))]
        except re.error:  # a class that only llguidance knows, such as of letters
            escapes = []
        members = r"\s\S" if found[0] == "." else _spelled(found[0]) if len(found[0]) == 1 else found[0]
        plain = rf'/[{members}&&[^"\\\x00-\x1f]]/{"i" * ("i" in flags)}'
        return f" ({' | '.join([plain, *(literal(_escaped(one)) for one in escapes)])})"

    return f"({_REGEX_PART.sub(part, pattern)})"
