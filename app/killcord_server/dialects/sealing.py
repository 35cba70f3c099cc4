"""Reasoning as the opaque string that clients carry from one turn to the next. It is not encrypted."""

import base64

_PREFIX = "killcord."


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Empty for one that another server made: a conversation may have begun elsewhere."""
    if not sealed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
