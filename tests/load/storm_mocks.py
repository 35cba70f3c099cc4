"""A server with slots that heeds hang-ups or does not, and a short way to storm it."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from killcord_load.storm import StormPlan, run_storm
from load.mocks import NOT_FOUND, events, listening, response

PATIENT_TOKENS, LEAVER_TOKENS = 4, 5000
BRIEF = {
    "seed": 1,
    "rate": 500,
    "patient_tokens": PATIENT_TOKENS,
    "leaver_tokens": LEAVER_TOKENS,
    "prefill_tokens": 200,
    "patience_seconds": 0.03,
    "hold_seconds": 0.03,
    "baseline_seconds": 0.1,
    "max_recovery_seconds": 60,
}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nX-Replica: b\r\n\r\n"


async def storm_on(url, on_progress=lambda progress: None, **settings):
    return await run_storm(StormPlan(url, **BRIEF | settings), on_progress)


def failed_checks(report):
    return [check.name for check in report.checks if not check.passed]


def openai_events(prompt_tokens, tokens):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    ending = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage}
    return [], {"choices": [{"delta": {"content": "word "}}]}, [ending], ending


def anthropic_events(prompt_tokens, tokens):
    usage = {"input_tokens": prompt_tokens - 2, "cache_read_input_tokens": 2, "output_tokens": 1}
    opening = [
        {"type": "message_start", "message": {"content": [], "stop_reason": None, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "ping"},
    ]
    token = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word "}}
    ending = [
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": tokens}},
        {"type": "message_stop"},
    ]
    content = [{"type": "text", "text": "word " * tokens}]
    whole = {"content": content, "stop_reason": "max_tokens", "usage": usage | {"output_tokens": tokens}}
    return opening, token, ending, whole


@dataclass
class Slotted:
    """It speaks both APIs, over HTTP/1.1 only. `endings` counts how the leavers' connections ended."""

    heeds_hangups: bool = True
    slots: int = 4
    status: object = None  # a function that gives the value of /status
    running: int = 0
    endings: Counter = field(default_factory=Counter)
    bodies: list = field(default_factory=list)

    def serve(self):
        self._slots = trio.Semaphore(self.slots)
        return listening(self.answer)

    async def answer(self, path, body, stream):
        if body is None:
            status, value = (200, self.status()) if self.status and path == "/status" else NOT_FOUND
            await stream.send_all(response(json.dumps(value).encode(), status))
            return
        self.bodies.append(body)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch, body, stream, nursery.cancel_scope)
            with suppress(trio.BrokenResourceError):
                await self.reply(path, body, stream)
            nursery.cancel_scope.cancel()

    async def reply(self, path, body, stream):
        async def send(data):
            with suppress(trio.BrokenResourceError):
                await stream.send_all(data if body.get("stream") else b"")

        shapes = anthropic_events if path == "/v1/messages" else openai_events
        opening, token, ending, whole = shapes(len(json.dumps(body["messages"])) // 4, body["max_tokens"])
        async with self._slots:
            self.running += 1
            try:
                await send(STREAM_HEAD + events(*opening))
                for _ in range(body["max_tokens"]):
                    await trio.sleep(0.005)
                    await send(events(token))
            finally:
                self.running -= 1
        await stream.send_all(events(*ending) if body.get("stream") else response(json.dumps(whole).encode()))

    async def _watch(self, body, stream, scope):
        ending = "fin"
        try:
            await stream.receive_some()
        except trio.BrokenResourceError:
            ending = "rst"
        self.endings[ending] += body["max_tokens"] == LEAVER_TOKENS
        if self.heeds_hangups:
            scope.cancel()
