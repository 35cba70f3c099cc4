"""Checks, before a body's JSON is decoded, that decoding it will take little time and memory.

A decoder holds up every thread while it runs, and makes 60 bytes or more of each `[]`.
"""

import numpy as np

from killcord import InvalidRequest

MAX_DEPTH = 256
MAX_ITEMS = 500_000  # strings, keys, lists and objects
MAX_ENTRIES = 2**21  # of all lists and objects, which may be token ids

_SLICE = 2**18
_UNSTRUCTURED = bytes(set(range(256)) - set(b'"[]{},'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


def check_json(body: bytes) -> None:
    if len(body) <= _SLICE and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    quotes = depth = containers = commas = 0
    escape = b""  # a backslash that ended the slice before
    for start in range(0, len(body), _SLICE):
        text = (escape + body[start : start + _SLICE]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        signs = np.frombuffer(
            text.replace(b'\\"', b"").translate(_ONE_KIND_OF_BRACKET, _UNSTRUCTURED), np.uint8
        )
        is_quote = signs == ord('"')
        outside = signs[(quotes + is_quote.cumsum()) % 2 == 0]
        opens = outside == ord("[")
        steps = opens.astype(np.int8) - (outside == ord("]"))
        if depth + steps.cumsum().max(initial=0) > MAX_DEPTH:
            raise InvalidRequest(f"the body's JSON is nested more than {MAX_DEPTH} deep")
        quotes += int(is_quote.sum())
        depth += int(steps.sum())
        containers += int(opens.sum())
        commas += int((outside == ord(",")).sum())
        if quotes // 2 + containers > MAX_ITEMS:
            raise InvalidRequest(
                f"the body's JSON has more than {MAX_ITEMS} strings, keys, lists and objects"
            )
        if commas >= MAX_ENTRIES:
            raise InvalidRequest(
                f"the body's JSON has more than {MAX_ENTRIES} entries in its lists and objects"
            )
