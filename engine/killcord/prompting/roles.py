"""Fits a conversation to the roles that a template has a place for.

Many templates take one leading system message, and raise for another or leave it out without a word.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from killcord.values.chat_template import ChatTemplate
from killcord.values.errors import InvalidRequest
from killcord.values.messages import Message

_PROBE = "killcord probe"


class Roles:
    def __init__(self, template: ChatTemplate) -> None:
        def keeps(role: str, before: Sequence[str], after: Sequence[str]) -> bool | None:
            """Whether such a message is written in its place. None if the template raises."""
            turns = [
                {"role": other, "content": f"turn {index}."} for index, other in enumerate([*before, *after])
            ]
            turns.insert(len(before), {"role": role, "content": _PROBE})
            try:
                text = template.render(turns, datetime.min)
            except InvalidRequest:
                return None
            return _PROBE in text[max(0, text.find(f"turn {len(before) - 1}.")) :]

        self._leading_system = keeps("system", [], ["user"])
        self._later_system = keeps("system", ["system", "user", "assistant"], ["user"])
        self._drops_tool = keeps("tool", ["user", "assistant"], ["user"]) is False
        try:
            self._drops_user = not template.writes_the_question()
        except InvalidRequest:  # It may need options, and tells each request what is wrong.
            self._drops_user = False

    def fit(self, conversation: Sequence[Message], *, results_have_a_place: bool) -> list[Message]:
        """System text that has no place of its own joins a neighbouring turn, so it stays where it was."""
        if self._drops_user:
            raise InvalidRequest(
                "the model's chat template never writes the user's message: "
                "ask for a completion, or give a working one with --chat-template",
                "messages",
            )
        fitted: list[Message] = []
        pending: Message | None = None
        for index, message in enumerate(conversation):
            if message.role == "tool" and self._drops_tool and not results_have_a_place:
                raise InvalidRequest(
                    "the model's chat template has no place for the role 'tool' without a call",
                    f"messages[{index}].role",
                )
            if message.role != "system":
                if pending and message.role == "assistant":
                    fitted.append(replace(pending, role="user"))
                elif pending:
                    message = replace(message, content=_joined(pending, message))
                fitted.append(message)
                pending = None
            elif pending:
                pending = replace(pending, content=_joined(pending, message))
            elif fitted and (
                fitted[-1].role == "system" or not (self._later_system or fitted[-1].role == "assistant")
            ):
                fitted[-1] = replace(fitted[-1], content=_joined(fitted[-1], message))
            elif self._later_system if fitted else self._leading_system:
                fitted.append(message)
            else:
                pending = message
        return [*fitted, replace(pending, role="user")] if pending else fitted


def _joined(first: Message, second: Message) -> str:
    return f"{first.content}\n\n{second.content}"
