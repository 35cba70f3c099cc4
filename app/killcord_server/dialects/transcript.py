"""Gathers the blocks and items of an API into the turns that a chat template expects."""

import base64
from dataclasses import dataclass, field
from typing import Literal

from killcord import Message, ToolCall
from killcord_server.dialects.options import Options

Speaker = Literal["system", "user", "assistant"]


@dataclass
class _Turn:
    role: Speaker | Literal["tool"]
    place: str
    call_id: str | None = None
    texts: list[str] = field(default_factory=list)
    length: int = 0
    checkpoints: list[int] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[tuple[ToolCall, str]] = field(default_factory=list)

    def message(self) -> Message:
        return Message(
            self.role,
            "\n".join(self.texts),
            tool_call_id=self.call_id,
            checkpoints=tuple(self.checkpoints),
            reasoning="\n".join(self.thoughts),
            tool_calls=tuple(call for call, _ in self.calls),
        )


class Transcript:
    """What is added goes to the turn that was begun last."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def speak(self, role: Speaker, place: str) -> None:
        """Neighbours with one role are parts of one turn. The library decides where system text goes."""
        last = self._turns[-1] if self._turns else None
        if not last or last.role != role or (role == "system" and last.place != place):
            self._turns.append(_Turn(role, place))

    @property
    def has_begun(self) -> bool:
        return any(turn.role != "system" for turn in self._turns)

    def answer(self, call_id: str, place: str) -> None:
        self._turns.append(_Turn("tool", place, call_id))

    def add_text(self, text: str) -> None:
        if text:
            turn = self._turns[-1]
            turn.length += len(text) + bool(turn.texts)
            turn.texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turns[-1].thoughts.append(text)

    def add_call(self, call: ToolCall, place: str) -> None:
        self._turns[-1].calls.append((call, place))

    def add_checkpoint(self) -> None:
        if self._turns:
            self._turns[-1].checkpoints.append(self._turns[-1].length)

    def put_into(self, options: Options, name: str) -> None:
        options.set("messages", [turn.message() for turn in self._turns], name)
        for index, turn in enumerate(self._turns):
            options.names[f"messages[{index}]"] = turn.place
            for number, (_, place) in enumerate(turn.calls):
                options.names[f"messages[{index}].tool_calls[{number}]"] = place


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
