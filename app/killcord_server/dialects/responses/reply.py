"""Events -> a Response, or its stream."""

from collections.abc import Iterator
from itertools import count

from killcord import Finished, Reasoning, Text, ToolCallStarted, Usage
from killcord_server.dialects import openai
from killcord_server.dialects.base import JSON, Failure, Stamp
from killcord_server.dialects.blocks import BlockEncoder, ContentBlock, Delta
from killcord_server.dialects.responses.tools import Tools, custom_input
from killcord_server.dialects.transcript import seal


class ResponseEncoder(BlockEncoder):
    def __init__(self, echo: JSON, tools: Tools, seals_reasoning: bool, stamp: Stamp) -> None:
        super().__init__()
        self._echo = echo
        self._tools = tools
        self._seals_reasoning = seals_reasoning
        self._stamp = stamp
        self._sequence = count()

    def keep_alive(self) -> Iterator[bytes]:
        """A real event: Codex's idle timer does not count comments."""
        return self._write([self._lifecycle("in_progress")] if self._begun else [])

    def error(self, failure: Failure) -> Iterator[bytes]:
        """The SDK raises for an event that has an `error`, and agents look for `response.failed`."""
        body = openai.error_body(failure)
        failed = self._lifecycle("failed", error={"code": "server_error", "message": failure.message})
        return self._write([body["error"] | body | {"type": "error"}, failed])

    def _frame(self, message: JSON) -> Iterator[bytes]:
        return super()._frame(message | {"sequence_number": next(self._sequence)})

    def _on_begin(self) -> list[JSON]:
        in_progress = self._lifecycle("in_progress")
        return [in_progress | {"type": "response.created"}, in_progress]

    def _on_open(self, block: ContentBlock) -> Iterator[JSON]:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if isinstance(block.opener, ToolCallStarted):
            yield added
        else:
            yield added | {"item": item | {"content": []}}
            yield self._about(block, "content_part.added", part=item["content"][0])

    def _on_delta(self, block: ContentBlock, delta: Delta) -> Iterator[JSON]:
        if isinstance(delta, Text):
            logprobs = openai.logprob_entries(delta.logprobs)
            yield self._about(block, "output_text.delta", delta=delta.text, logprobs=logprobs)
        elif isinstance(delta, Reasoning):
            yield self._about(block, "reasoning_text.delta", delta=delta.text)
        elif not self._is_custom(block):
            yield self._about(block, "function_call_arguments.delta", delta=delta.text)

    def _on_close(self, block: ContentBlock) -> Iterator[JSON]:
        item = self._item(block)
        if not isinstance(block.opener, ToolCallStarted):
            (part,) = item["content"]
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about(block, f"{part['type']}.done", **done)
            yield self._about(block, "content_part.done", part=part)
        elif block.is_whole and self._is_custom(block):
            # In one piece, since it has to be taken out of its JSON.
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.is_whole:
            yield self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _on_finish(self, finished: Finished) -> Iterator[JSON]:
        response = self._whole(finished)
        yield {"type": f"response.{response['status']}", "response": response}

    def _whole(self, finished: Finished) -> JSON:
        ending = {"usage": _usage(finished.usage), "finish_cause": finished.cause}
        if finished.reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **ending)
        return self._response("completed", **ending)

    def _lifecycle(self, status: str, **fields: object) -> JSON:
        return {"type": f"response.{status}", "response": self._response(status, **fields)}

    def _response(self, status: str, **fields: object) -> JSON:
        return {
            "id": "resp_" + self._stamp.id,
            "object": "response",
            "created_at": self._stamp.created,
            "model": self._stamp.model,
            "status": status,
            "output": [*map(self._item, self._closed)],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": self._stamp.sampling.temperature,
            "top_p": self._stamp.sampling.top_p,
            **self._echo,
            **fields,
        }

    def _item(self, block: ContentBlock) -> JSON:
        text, opener = block.text, block.opener
        item: JSON = {"id": self._id(block), "status": "completed" if block.is_whole else "incomplete"}
        if isinstance(opener, Text):
            logprobs = openai.logprob_entries(block.logprobs)
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if isinstance(opener, Reasoning):
            item |= {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }
            return item | {"encrypted_content": seal(text) if self._seals_reasoning and text else None}
        named = self._tools.declared(opener.name).named
        item |= {"call_id": opener.id, "name": named.name}
        if named.namespace:
            item["namespace"] = named.namespace
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": custom_input(text) if block.is_whole else ""}
        return item | {"type": "function_call", "arguments": text}

    def _about(self, block: ContentBlock, what: str, **fields: object) -> JSON:
        event = {
            "type": f"response.{what}",
            "item_id": self._id(block),
            "output_index": block.index,
            **fields,
        }
        return event if isinstance(block.opener, ToolCallStarted) else event | {"content_index": 0}

    def _id(self, block: ContentBlock) -> str:
        prefix = {Text: "msg", Reasoning: "rs", ToolCallStarted: "fc"}[type(block.opener)]
        return f"{'ctc' if self._is_custom(block) else prefix}_{self._stamp.id}_{block.index}"

    def _is_custom(self, block: ContentBlock) -> bool:
        return isinstance(block.opener, ToolCallStarted) and self._tools.declared(block.opener.name).is_custom


def _usage(usage: Usage) -> JSON:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
