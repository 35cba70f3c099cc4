"""Where a conversation's messages lie among the tokens of its prompt."""

import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from itertools import accumulate

from killcord.backend.protocol import Marker
from killcord.values.messages import Message
from killcord.values.sequence import Prompt, Tokens

_TAIL = 48  # characters by which a content is still found when the template has cut its start
_NEAR = 256  # more characters than a template writes between two parts of a turn
_TRIES = 64
_BLOCK = 4096  # characters for one search, during which no other thread runs
_MOST_MISSES = 2**14  # blocks searched in vain, after which no search goes beyond its first
_LONG_INSERT = 400  # characters


@dataclass(frozen=True, slots=True)
class Landmarks:
    """How a message's reasoning and calls show in a prompt."""

    before_reasoning: str = ""
    calls: tuple[str, ...] = ()  # each one's name and arguments


class _Search:
    """Finds parts of a prompt in linear time, however many of them the template has changed."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._misses = 0

    def find(self, part: str, start: int, last: int | None = None) -> int:
        """A long part is known by its two ends. It begins at `last` at the latest."""
        text, head, tail = self.text, part[:_TAIL], part[-_TAIL:]
        last = len(text) - len(part) if last is None else last
        while start <= last:
            found = text.find(head, start, min(start + _BLOCK, last) + len(head))
            if found >= 0 and text.startswith(tail, found + len(part) - len(tail)):
                return found
            self._misses += 1
            if self._misses > _MOST_MISSES:
                break
            start = found + 1 if found >= 0 else start + _BLOCK
        return -1


class Layout:
    """Collects a prompt as it is tokenised, piece by piece, and maps its characters to its tokens."""

    def __init__(self, piece_of: Callable[[int], bytes], first: list[int]) -> None:
        self.ids = array("i", first)
        self._piece_of = piece_of
        self._written = StringIO()
        self._character_starts = array("I", [0])
        self._token_starts = array("I", [len(first)])
        self._marker_starts = array("I")
        self._byte_ends: dict[int, Sequence[int]] = {}

    def add(self, piece: Marker | str, ids: Iterable[int]) -> None:
        start = self._character_starts[-1]
        if isinstance(piece, Marker):
            if not piece.visible:
                self._marker_starts.append(start)
            piece = piece.text
        self.ids.extend(ids)
        self._character_starts.append(start + self._written.write(piece))
        self._token_starts.append(len(self.ids))

    @cached_property
    def _text(self) -> str:
        """Once all is added."""
        with self._written:
            return self._written.getvalue()

    def token_at(self, character: int) -> int:
        """How many whole tokens lie before a character."""
        index = bisect_right(self._character_starts, character) - 1
        start = self._character_starts[index]
        if character == start or index == len(self._character_starts) - 1:
            return self._token_starts[index]
        if index not in self._byte_ends:
            ids = self.ids[self._token_starts[index] : self._token_starts[index + 1]]
            self._byte_ends[index] = array("I", accumulate(map(len, map(self._piece_of, ids))))
        size = len(self._text[start:character].encode())
        return self._token_starts[index] + bisect_right(self._byte_ends[index], size)

    def conversation(
        self,
        tokens: Tokens,
        messages: Sequence[Message],
        landmarks: Callable[[Message], Landmarks],
        reply_length: int,
    ) -> Prompt:
        """Templates do not say where messages begin, so look for each content in turn.

        A message begins at the last marker before its content. A wrong guess costs reuse, never correctness.
        The last `reply_length` characters already belong to the reply.
        """
        text, cursor = self._text[: len(self._text) - reply_length], 0
        search = _Search(text)
        first_turn = next((message for message in messages if message.role != "system"), None)
        starts: list[int] = []
        hints: list[int] = []
        seams: list[int] = []
        hinted_ends: list[int] = []
        for index, message in enumerate(messages):
            marks = landmarks(message) if message.reasoning or message.tool_calls else Landmarks()
            low, beginnings = cursor, []
            if (at := _find_reasoning(text, cursor, message.reasoning.strip(), marks)) >= 0:
                beginnings.append(at)
                cursor = search.find(message.reasoning.strip(), at + len(marks.before_reasoning))
                cursor += len(message.reasoning.strip())
            found, length = self._find_content(search, cursor, message.content.strip(), message is first_turn)
            beginnings += [found] if length else []
            cursor = found + length
            end = len(message.content.rstrip())
            hints += (
                self.token_at(max(found, cursor - (end - at))) for at in message.checkpoints if at < end
            )
            hinted_ends += [index + 1] if any(at >= end for at in message.checkpoints) else []
            for part in filter(None, marks.calls):
                # Or by its end, since templates differ in how they write values.
                for spelling in (part, part[-_TAIL:]):
                    if (at := search.find(spelling, cursor, cursor + len(part) - len(spelling) + _NEAR)) >= 0:
                        beginnings.append(at)
                        cursor = at + len(spelling)
                        break
            beginning = min(beginnings, default=found)
            starts.append(self._turn_start(low, beginning, beginning if length else low))
            if beginning - low > _LONG_INSERT:
                seams += map(self.token_at, (low, beginning))

        last = len(tokens) - 1
        starts = [min(start, last) for start in (*starts, self._turn_start(cursor, len(text), cursor))]
        hints += (starts[index] for index in hinted_ends)
        users = [start for start, message in zip(starts, messages, strict=False) if message.role == "user"]
        hints, seams = ([min(position, last) for position in kind] for kind in (hints, seams))
        return Prompt(
            tokens, starts[-1], tuple(starts[:-1]), max(users, default=0), tuple(hints), tuple(seams)
        )

    def _find_content(self, search: _Search, cursor: int, content: str, after_tools: bool) -> tuple[int, int]:
        """Where it is, and how long there."""
        for spelling in _spellings(content):
            if (found := search.find(spelling, cursor)) >= 0:
                return self._ending_a_turn(search, found, spelling) if after_tools else found, len(spelling)
        return cursor, 0

    def _ending_a_turn(self, search: _Search, first: int, content: str) -> int:
        """A short message may well occur in the description of the tools before it."""
        text, found = search.text, first
        for _ in range(_TRIES if content else 0):
            end = found + len(content)
            index = bisect_right(self._marker_starts, end - 1)
            marker = self._marker_starts[index] if index < len(self._marker_starts) else len(text)
            if text.startswith("\n\n", end) or not text[end : min(marker, end + _NEAR)].strip():
                return found
            if (found := search.find(content, end)) < 0:
                break
        return first

    def _turn_start(self, low: int, high: int, otherwise: int) -> int:
        index = bisect_right(self._marker_starts, high) - 1
        return self.token_at(
            self._marker_starts[index] if index >= 0 and self._marker_starts[index] >= low else otherwise
        )


def _spellings(content: str) -> Iterator[str]:
    """As it is, as the JSON string that some templates make of it, and its end."""
    yield content
    blocks = (content[at : at + _BLOCK] for at in range(0, len(content), _BLOCK))
    yield "".join(json.dumps(block, ensure_ascii=False)[1:-1] for block in blocks)
    yield content[-_TAIL:]


def _find_reasoning(text: str, cursor: int, reasoning: str, marks: Landmarks) -> int:
    """Where its opening marker is. Negative if the template left it out, as most do with old reasoning."""
    opening = marks.before_reasoning
    at = text.find(opening, cursor, cursor + _NEAR) if opening and reasoning else -1
    inside = at + len(opening)
    return (
        at
        if at >= 0 and text[inside : inside + len(reasoning) + _NEAR].lstrip().startswith(reasoning)
        else -1
    )
