"""Tokenises a long text in stretches, to the ids that it would get in one piece.

No place is a safe cut for every vocabulary. So each stretch begins before the last one ends, and the
overlap is also tokenised alone. Its last tokens end the earlier stretch too, and its first begin the
later one. Tokens that are among both have felt neither cut, and there the two are joined.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from killcord.backend.protocol import After, Tokenizer

# A call of the tokenizer cannot be stopped, and some of llama.cpp's pre-tokenizers recurse once per
# character of a word, which would overflow the stack. A tokenizer may ask for a longer `stretch`.
STRETCH = 4096
# The least characters of each overlap to try. All exceed WordPiece's longest word. A repeat starts
# one token earlier, which may be in step with a pre-tokenizer's groups of digits.
_OVERLAPS = (128, 128, 128, 512, 512, 512, STRETCH // 2)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Join(NamedTuple):
    agreed: int  # tokens that both stretches have
    dropped: int  # last tokens of the earlier one, which the later one replaces
    start: int
    end: int
    ids: list[int]


def stretches(tokenizer: Tokenizer, text: str, after: After) -> Iterator[tuple[str, list[int]]]:
    """Parts of the text with their ids. Where a tokenizer normalises, the two correspond only roughly."""
    width: int = tokenizer.stretch or STRETCH
    start, end, ids = 0, width, tokenizer.encode(text[:width], after)
    while end < len(text):
        join = _join(tokenizer, text, end, ids, width)
        cut = min(max(start, join.start), end)
        yield text[start:cut], ids[: len(ids) - join.dropped]
        start, end, ids = cut, join.end, join.ids
    yield text[start:], ids


def _join(tokenizer: Tokenizer, text: str, end: int, earlier: list[int], width: int) -> _Join:
    best: _Join | None = None
    boundaries = accumulate(_lengths(tokenizer, reversed(earlier)))
    for least in _OVERLAPS:
        # From a token's start, since a run such as of spaces never gets back in step.
        length = min(next((length for length in boundaries if length >= least), least), STRETCH // 2)
        start = end - length
        stop = start + width - width % length  # so that in a run it ends in step with the overlap
        overlap, later = (tokenizer.encode(text[start:until], "text") for until in (end, stop))
        dropped = _common(reversed(overlap), reversed(earlier))
        skipped = len(overlap) - dropped
        agreed = _common(overlap, later) - skipped
        if agreed > (best.agreed if best else -1):
            cut = start + sum(_lengths(tokenizer, overlap[:skipped]))
            best = _Join(agreed, dropped, cut, stop, later[skipped:])
        if 2 * agreed >= len(overlap):  # fewer may be chance
            break
    return best or _Join(0, 0, end, end + width, tokenizer.encode(text[end : end + width], "text"))


def _lengths(tokenizer: Tokenizer, ids: Iterable[int]) -> Iterator[int]:
    """How many characters begin in each token."""
    return (len(tokenizer.piece(token).translate(None, _CONTINUATION_BYTES)) for token in ids)


def _common(first: Iterable[int], second: Iterable[int]) -> int:
    count = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        count += 1
    return count
