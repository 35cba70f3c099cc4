"""Where a conversation's messages lie among the tokens of its prompt."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from killcord.backend.protocol import Marker, Tokens
from killcord.chat.messages import Message

_TAIL = 48  # characters by which a content is still found when the template has cut its start
_LOOSE_END = 4  # last tokens of a raw prompt, which may be tokenised differently once more text follows


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids, and the positions among them at which later prompts are likely to part from this one."""

    tokens: Tokens
    reply_start: int
    message_starts: tuple[int, ...] = ()
    last_user_start: int = 0
    hints: tuple[int, ...] = ()

    @classmethod
    def raw(cls, tokens: Tokens, hints: Sequence[int] = ()) -> "Prompt":
        last = len(tokens) - 1
        return cls(tokens, max(0, len(tokens) - _LOOSE_END), hints=tuple(min(hint, last) for hint in hints))

    def message_at(self, token: int) -> int | None:
        """None before the first message, and in the opening of the reply."""
        index = bisect_right(self.message_starts, token) - 1
        return index if index >= 0 and token < self.reply_start else None


class Layout:
    """Collects a prompt as it is tokenised, piece by piece, and maps its characters to its tokens."""

    def __init__(self, piece_of: Callable[[int], bytes], first: list[int]) -> None:
        self.ids = first
        self._piece_of = piece_of
        self._texts: list[str] = []
        self._character_starts = [0]
        self._token_starts = [len(first)]
        self._marker_starts: list[int] = []
        self._byte_ends: dict[int, list[int]] = {}

    def add(self, piece: Marker | str, ids: list[int]) -> None:
        if isinstance(piece, Marker) and not piece.visible:
            self._marker_starts.append(self._character_starts[-1])
        self._texts.append(piece.text if isinstance(piece, Marker) else piece)
        self.ids += ids
        self._character_starts.append(self._character_starts[-1] + len(self._texts[-1]))
        self._token_starts.append(len(self.ids))

    def token_at(self, character: int) -> int:
        """How many whole tokens lie before a character."""
        index = bisect_right(self._character_starts, character) - 1
        if not (inside := character - self._character_starts[index]) or index == len(self._texts):
            return self._token_starts[index]
        if index not in self._byte_ends:
            ids = self.ids[self._token_starts[index] : self._token_starts[index + 1]]
            self._byte_ends[index] = list(accumulate(len(self._piece_of(token)) for token in ids))
        size = len(self._texts[index][:inside].encode())
        return self._token_starts[index] + bisect_right(self._byte_ends[index], size)

    def conversation(self, tokens: Tokens, messages: Sequence[Message]) -> Prompt:
        """Templates do not say where messages begin, so look for each content in turn.

        A message begins at the last marker before its content. A wrong guess costs reuse, never correctness.
        """
        text, cursor = "".join(self._texts), 0
        starts: list[int] = []
        hints: list[int] = []
        hinted_ends: list[int] = []
        for index, message in enumerate(messages):
            content = message.content.strip()
            found = text.find(content, cursor)
            if found < 0:
                content = content[-_TAIL:]
                found = text.find(content, cursor)
            if found < 0:
                content, found = "", cursor
            starts.append(self._turn_start(cursor, found, found))
            cursor = found + len(content)
            end = len(message.content.rstrip())
            hints += (
                self.token_at(max(found, cursor - (end - at))) for at in message.checkpoints if at < end
            )
            hinted_ends += [index + 1] if any(at >= end for at in message.checkpoints) else []

        last = len(tokens) - 1
        starts = [min(start, last) for start in (*starts, self._turn_start(cursor, len(text), cursor))]
        hints += (starts[index] for index in hinted_ends)
        users = [start for start, message in zip(starts, messages, strict=False) if message.role == "user"]
        return Prompt(
            tokens, starts[-1], tuple(starts[:-1]), max(users, default=0), tuple(min(h, last) for h in hints)
        )

    def _turn_start(self, low: int, high: int, otherwise: int) -> int:
        index = bisect_right(self._marker_starts, high) - 1
        return self.token_at(
            self._marker_starts[index] if index >= 0 and self._marker_starts[index] >= low else otherwise
        )
