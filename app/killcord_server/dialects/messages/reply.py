"""Events -> a Message, or its stream."""

from collections.abc import Iterator

import msgspec

from killcord import Finished, Reasoning, Text, ToolCallStarted, Usage
from killcord_server.dialects import anthropic
from killcord_server.dialects.base import JSON, Failure, Stamp
from killcord_server.dialects.blocks import BlockEncoder, ContentBlock, Delta
from killcord_server.dialects.transcript import seal

_STOP_REASONS = {
    "end_of_turn": "end_turn",
    "tool_calls": "tool_use",
    "stop_string": "stop_sequence",
    "context_full": "model_context_window_exceeded",
}


class MessageEncoder(BlockEncoder):
    def __init__(self, hides_thinking: bool, stamp: Stamp) -> None:
        super().__init__()
        self._hides_thinking = hides_thinking
        self._stamp = stamp

    def keep_alive(self) -> Iterator[bytes]:
        return self._write([{"type": "ping"}])

    def error(self, failure: Failure) -> Iterator[bytes]:
        return self._write([anthropic.error_body(failure)])

    def _on_begin(self) -> Iterator[JSON]:
        # What the cache gave is not known yet. The usage in `message_delta` replaces this one.
        yield {"type": "message_start", "message": self._message([], Usage(self._stamp.prompt_tokens, 0))}

    def _on_open(self, block: ContentBlock) -> Iterator[JSON]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _on_delta(self, block: ContentBlock, delta: Delta) -> Iterator[JSON]:
        if isinstance(delta, Text):
            yield _delta(block, "text_delta", text=delta.text)
        elif not isinstance(delta, Reasoning):
            yield _delta(block, "input_json_delta", partial_json=delta.text)
        elif not self._hides_thinking:
            yield _delta(block, "thinking_delta", thinking=delta.text)

    def _on_close(self, block: ContentBlock) -> Iterator[JSON]:
        if isinstance(block.opener, Reasoning):
            yield _delta(block, "signature_delta", signature=self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def _on_finish(self, finished: Finished) -> Iterator[JSON]:
        yield {"type": "message_delta", "delta": _ending(finished), "usage": _usage(finished.usage)}
        yield {"type": "message_stop"}

    def _whole(self, finished: Finished) -> JSON:
        """A call that is not whole is left out, since half of its input is no JSON."""
        kept = [
            block for block in self._closed if block.is_whole or type(block.opener) is not ToolCallStarted
        ]
        return self._message([*map(self._content, kept)], finished.usage) | _ending(finished)

    def _content(self, block: ContentBlock) -> JSON:
        text, opener = block.text, block.opener
        if isinstance(opener, Text):
            return {"type": "text", "text": text}
        if isinstance(opener, ToolCallStarted):
            return {
                "type": "tool_use",
                "id": opener.id,
                "name": opener.name,
                "input": msgspec.Raw(text or "{}"),
            }
        # Hidden thinking comes back in its signature.
        shown, sealed = ("", text) if self._hides_thinking else (text, "")
        return {"type": "thinking", "thinking": shown, "signature": text and seal(sealed)}

    def _message(self, content: list[JSON], usage: Usage) -> JSON:
        return {
            "id": "msg_" + self._stamp.id,
            "type": "message",
            "role": "assistant",
            "model": self._stamp.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }


def _delta(block: ContentBlock, kind: str, **fields: str) -> JSON:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _ending(finished: Finished) -> JSON:
    reason = _STOP_REASONS.get(finished.cause, "max_tokens")
    return {"stop_reason": reason, "stop_sequence": finished.stop_string, "finish_cause": finished.cause}


def _usage(usage: Usage) -> JSON:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
