"""Fits a conversation to the roles that a template has a place for, and to the order that it insists on.

Many templates take one leading system message, and raise for another or leave it out without a word.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby

from killcord.values.chat_template import ChatTemplate
from killcord.values.errors import InvalidRequest
from killcord.values.messages import Message

_PROBE = "killcord probe"
_NOTHING_SAID = Message("user", "...")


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
        self._lone_system = keeps("system", [], [])
        self._later_system = keeps("system", ["system", "user", "assistant"], ["user"])
        self._lone_result = keeps("tool", ["user", "assistant"], ["user"])
        try:
            self._drops_user = not template.writes_the_question()
        except InvalidRequest:  # It may need options, and tells each request what is wrong.
            self._drops_user = False

    def fit(self, conversation: Sequence[Message]) -> list[Message]:
        """System text that has no place of its own joins a neighbouring turn, so it stays where it was."""
        if self._drops_user:
            raise InvalidRequest(
                "the model's chat template never writes the user's message: "
                "ask for a completion, or give a working one with --chat-template",
                "messages",
            )
        fitted: list[Message] = []
        pending: Message | None = None
        for message in conversation if self._lone_result else _without_lone_results(conversation):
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
        if len(fitted) == 1 and fitted[0].role == "system" and not self._lone_system:
            pending = fitted.pop()
        return _merged([*fitted, replace(pending, role="user")] if pending else fitted, by_name=True)


def alternating(messages: Sequence[Message]) -> list[Message]:
    """For a template that refuses them as they are: a user begins, and each call has a result."""
    said = [m for m in _without_lone_results(messages) if m.content or m.tool_calls or m.role != "assistant"]
    turns = _merged(list(_with_all_results(said)), by_name=False)
    first = next((at for at, message in enumerate(turns) if message.role != "system"), len(turns))
    if first == len(turns) or turns[first].role != "user":
        turns.insert(first, _NOTHING_SAID)
    return turns


def as_response(result: Message) -> str:
    return f"The tool returned: {result.content}"


def _without_lone_results(messages: Sequence[Message]) -> Iterator[Message]:
    """A client that trims its history may cut a call off, and keep the result."""
    has_call = False
    for message in messages:
        if message.role in ("user", "assistant"):
            has_call = bool(message.tool_calls)
        yield Message("user", as_response(message)) if message.role == "tool" and not has_call else message


def _with_all_results(messages: Sequence[Message]) -> Iterator[Message]:
    waiting: list[str] = []
    for message in [*messages, None]:
        if message and message.role == "tool":
            del waiting[: 1 if message.tool_call_id not in waiting else 0]
            waiting = [id_ for id_ in waiting if id_ != message.tool_call_id]
        else:
            yield from (Message("tool", "(no result)", tool_call_id=id_) for id_ in waiting)
            waiting = [call.id for call in message.tool_calls] if message else []
        if message:
            yield message


def _merged(messages: Sequence[Message], *, by_name: bool) -> list[Message]:
    """Neighbours with one role are one turn. With `by_name`, only if they have one speaker too."""
    merged: list[Message] = []
    for (role, _), neighbours in groupby(messages, lambda message: (message.role, by_name and message.name)):
        run = list(neighbours)
        if role != "tool" and len(run) > 1:
            content, reasoning = (
                "\n".join(filter(None, texts))
                for texts in ([m.content for m in run], [m.reasoning for m in run])
            )
            calls = tuple(call for message in run for call in message.tool_calls)
            run = [replace(run[0], content=content, reasoning=reasoning, tool_calls=calls)]
        merged += run
    return merged


def _joined(first: Message, second: Message) -> str:
    return f"{first.content}\n\n{second.content}"
