"""Gives messages to a template in the shape that it can take, which is found by trying it out."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from killcord.values.chat_template import ChatTemplate
from killcord.values.errors import InvalidRequest
from killcord.values.messages import Message
from killcord.values.tools import ToolCall, parsed_arguments

Turn = dict[str, Any]

# Words for probes, which no template has and no filter changes.
QUESTION, PROSE, THOUGHT, RESULT = "qzquestion", "qzprose", "qzthought", "qzresult"
CALLS = ToolCall("qzfirstid", "qzone", "{}"), ToolCall("qzotherid", "qztwo", "{}")
CALLING = Message("assistant", "", tool_calls=CALLS[:1])
ANSWERED = Message("tool", RESULT, tool_call_id=CALLS[0].id)

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def switched(on: bool) -> dict[str, bool]:
    """The variables with which templates turn reasoning on and off."""
    return {"enable_thinking": on, "thinking": on}


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._needs_reasoning = self._wants_json_text = False
        self._no_content: str | None = ""
        plain = Message("assistant", PROSE), Message("user", QUESTION)
        self._needs_reasoning = not self.tried(*plain)
        self._needs_reasoning &= bool(self.tried(*plain))
        lengths = {}
        for shape in ((False, ""), (False, None), (True, ""), (True, None)):
            self._wants_json_text, self._no_content = shape
            text = self.tried(CALLING, ANSWERED).partition(QUESTION)[2]
            if CALLS[0].name in text.partition(RESULT)[0] and "None" not in text:
                lengths[shape] = shape[0], len(text)  # An empty content may get a turn of its own.
        self._wants_json_text, self._no_content = min(lengths, key=lengths.__getitem__, default=(False, ""))
        long_id = replace(CALLS[0], id="call_" + CALLS[0].id)
        takes_any = self.tried(
            replace(CALLING, tool_calls=(long_id,)), replace(ANSWERED, tool_call_id=long_id.id)
        )
        self.id_length = len(CALLS[0].id) if lengths and not takes_any else None

    def render(
        self,
        messages: Sequence[Message],
        now: datetime,
        variables: Mapping[str, Any],
        escape: Callable[[Any], Any] = lambda value: value,
    ) -> str:
        """`escape` is for the arguments of calls, once they are parsed."""
        return self.template.render([self._turn(message, escape) for message in messages], now, variables)

    def tried(self, *messages: Message, **variables: Any) -> str:
        """A question and then these. Empty if the template refuses."""
        try:
            return self.render([Message("user", QUESTION), *messages], datetime.min, variables)
        except InvalidRequest:
            return ""

    def _turn(self, message: Message, escape: Callable[[Any], Any]) -> Turn:
        turn: Turn = {"role": message.role, "content": message.content}
        names = {"name": message.name, "tool_call_id": message.tool_call_id}
        turn |= {key: value for key, value in names.items() if value is not None}
        if message.reasoning or (self._needs_reasoning and message.role == "assistant"):
            turn |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
        if message.tool_calls:
            turn["content"] = message.content or self._no_content
            turn["tool_calls"] = [self._call(call, escape) for call in message.tool_calls]
        return turn

    def _call(self, call: ToolCall, escape: Callable[[Any], Any]) -> Turn:
        arguments = escape(parsed_arguments(call))
        given = json.dumps(arguments, ensure_ascii=False) if self._wants_json_text else arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": given}}
