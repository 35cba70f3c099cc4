"""The three chat APIs through their official SDKs, behind one face, so that a case is written once."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anthropic
import pytest

from support.serving import serving

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
CLOCK = {"name": "clock", "description": "The time."}


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list  # (name, arguments) of the finished ones
    ending: str  # stop, tool_calls or length
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)
    call_ids: list = field(compare=False)
    turns: list = field(compare=False)  # what a client sends back


class Chat:
    path = "/v1/chat/completions"
    schema_place = "tools[{}].function.parameters"
    format_field = "response_format"

    def __init__(self, server):
        self.client = server.openai()

    @staticmethod
    def body(turns, tools=(), choice=None, limit=None, schema=None, parallel=True, think=True):
        body = {"messages": turns, "reasoning_effort": "high" if think else "none"}
        if tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in tools]
            body["parallel_tool_calls"] = parallel
        if choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("none", "required") else named
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        return body | {"max_completion_tokens": limit}

    @staticmethod
    def results(answer, content):
        return [{"role": "tool", "tool_call_id": id_, "content": content} for id_ in answer.call_ids]

    async def ask(self, turns, stream=False, extra=None, **asked):
        body = self.body(turns, **asked) | {"model": "any", "extra_body": extra}
        if stream:
            usage = {"include_usage": True}
            async with self.client.chat.completions.stream(**body, stream_options=usage) as events:
                await events.until_done()
                reply = events.current_completion_snapshot
        else:
            reply = await self.client.chat.completions.create(**body)
        message, ending = reply.choices[0].message, reply.choices[0].finish_reason
        calls = message.tool_calls or []
        if stream and ending == "length":  # this API has no other way to say that a call is cut short
            calls = calls[:-1]
        return Answer(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            ending,
            reply.usage.prompt_tokens,
            reply.usage.completion_tokens,
            reply.usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
            [message.to_dict()],
        )


class Messages:
    path = MESSAGES
    schema_place = "tools[{}].input_schema"
    format_field = "output_config.format"

    def __init__(self, server):
        self.client = anthropic.AsyncAnthropic(base_url=server.url, api_key="none", max_retries=0)

    @staticmethod
    def body(turns, tools=(), choice=None, limit=None, schema=None, parallel=True, think=True):
        body = {"messages": turns, "max_tokens": limit or 4096}
        if think:
            body["thinking"] = {"type": "adaptive"}
        if tools:
            body["tools"] = [
                {key.replace("parameters", "input_schema"): value for key, value in tool.items()}
                for tool in tools
            ]
            kind = {None: "auto", "none": "none", "required": "any"}.get(choice, "tool")
            body["tool_choice"] = {"type": kind, "name": choice, "disable_parallel_tool_use": not parallel}
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return body

    @staticmethod
    def results(answer, content):
        blocks = [{"type": "tool_result", "tool_use_id": id_, "content": content} for id_ in answer.call_ids]
        return [{"role": "user", "content": blocks}]

    async def ask(self, turns, stream=False, extra=None, **asked):
        body = self.body(turns, **asked) | {"model": "any", "extra_body": extra}
        if stream:
            async with self.client.messages.stream(**body) as events:
                reply = await events.get_final_message()
        else:
            reply = await self.client.messages.create(**body)
        ending = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}[reply.stop_reason]
        calls = [block for block in reply.content if block.type == "tool_use"]
        if stream and ending == "length":  # this API has no other way to say that a call is cut short
            calls = calls[:-1]
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            ending,
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.output_tokens,
            reply.usage.cache_read_input_tokens,
            [call.id for call in calls],
            [{"role": "assistant", "content": reply.content}],
        )


class Responses:
    path = RESPONSES
    schema_place = "tools[{}].parameters"
    format_field = "text.format"

    def __init__(self, server):
        self.client = server.openai()

    @staticmethod
    def body(turns, tools=(), choice=None, limit=None, schema=None, parallel=True, think=True):
        body = {"input": turns, "reasoning": {"effort": "high" if think else "none"}}
        if tools:
            body["tools"] = [{"type": "function"} | tool for tool in tools]
            body["parallel_tool_calls"] = parallel
        if choice:
            body["tool_choice"] = (
                choice if choice in ("none", "required") else {"type": "function", "name": choice}
            )
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "it", "schema": schema}}
        return body | {"max_output_tokens": limit}

    @staticmethod
    def results(answer, content):
        return [
            {"type": "function_call_output", "call_id": id_, "output": content} for id_ in answer.call_ids
        ]

    async def ask(self, turns, stream=False, extra=None, **asked):
        body = self.body(turns, **asked) | {"model": "any", "extra_body": extra}
        if stream:
            async with self.client.responses.stream(**body) as events:
                reply = [event async for event in events][-1].response
        else:
            reply = await self.client.responses.create(**body)
        calls = [item for item in reply.output if (item.type, item.status) == ("function_call", "completed")]
        return Answer(
            reply.output_text,
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            [(call.name, json.loads(call.arguments)) for call in calls],
            {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[reply.status],
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
            [item.to_dict() for item in reply.output],
        )


every_api = pytest.mark.parametrize("kind", [Chat, Messages, Responses])
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@asynccontextmanager
async def speaking(kind, model, limits=None, **settings):
    async with serving(model, limits, **settings) as server:
        api = kind(server)
        api.server = server
        async with api.client:
            yield api


async def refusal(server, path, body):
    """The message of a 400, which has to come as JSON and not as a stream."""
    response = await server.http.post(path, json=body | {"stream": True})
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    if path != MESSAGES:
        assert error["param"] in error["message"]
    return error["message"]
