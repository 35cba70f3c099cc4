"""What the scripted model says when it thinks and calls tools."""

import json

from killcord.testing import ScriptedBackend
from killcord.testing.vocabulary import TOOL_TEMPLATE


def tool_backend(reply, **options):
    return ScriptedBackend(reply, chat_template=TOOL_TEMPLATE, **options)


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, /, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def last_prompt(backend):
    return backend.tokenizer.decode(backend.prompts[-1])
