"""Small servers that behave as told, and a short way to race them."""

import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

import h11
import trio

from killcord_load.bench.measuring import Timing
from killcord_load.bench.plan import BenchOptions, read_plan
from killcord_load.bench.run import Benchmark

BRISK = Timing(
    limit_seconds=60,
    poll_seconds=0.001,
    storm_seconds=0.5,
    decode_seconds=(0.01, 0.02),
    prefill_seconds=(0.01, 0.02),
)
VARIANT_OPTIONS = ("hybrids", "windows", "large", "large_drafts", "small_pools", "small_pool_hybrids")
NOT_FOUND = 404, {"error": {"message": "no such path"}}


def plan_for(urls, **options):
    return read_plan(BenchOptions(urls, **{"repeats": 1} | options))


async def race(*urls, timing=BRISK, **options):
    running = Benchmark(replace(plan_for(urls, **{"seed": 1} | options), timing=timing))
    await running.run()
    return running.report()


def only_cell(report):
    (row,) = report.workloads.values()
    (cell,) = row.cells.values()
    return cell


def shared_length(one, other):
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def events(*values):
    return b"".join(b"data: " + json.dumps(value).encode() + b"\n\n" for value in values)


def response(body, status=200):
    return b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


@asynccontextmanager
async def listening(answer, tls=None, heads=None):
    """Gives a URL. `answer(path, body, stream)` writes to the stream, which is then closed.

    `heads` collects each request's header lines.
    """

    async def handle(stream):
        with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            connection, path, body = h11.Connection(h11.SERVER), None, b""
            while not isinstance(event := connection.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    connection.receive_data(await stream.receive_some())
                elif isinstance(event, h11.Request):
                    path = event.target.decode()
                    if heads is not None:
                        heads.append([b": ".join(header).decode() for header in event.headers])
                elif isinstance(event, h11.Data):
                    body += event.data
                else:
                    return
            await answer(path, json.loads(body or "null"), stream)

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.socket.getsockname()[1]}"
    async with trio.open_nursery() as nursery:
        wrapped = trio.SSLListener(listener, tls, https_compatible=True) if tls else listener
        await nursery.start(trio.serve_listeners, handle, [wrapped])
        yield url
        nursery.cancel_scope.cancel()


@dataclass
class Peer:
    """A server with a token for every four characters and a perfect cache. A reply is one chunk."""

    streams_usage: bool = True
    cache_report: str | None = "usage"
    tokenizes: bool = False
    most_tokens: int = 10**6
    longest_prompt: int = 10**6
    say: object = lambda body, tokens: "word " * tokens
    pages: dict = field(default_factory=dict)  # path -> a function that gives the status and the value
    bodies: list = field(default_factory=list)
    seen: list = field(default_factory=list)

    def serve(self):
        return listening(self.answer)

    def asked(self, max_tokens):
        return [body for body in self.bodies if body["max_tokens"] == max_tokens]

    async def answer(self, path, body, stream):
        if path.endswith("completions"):
            self.bodies.append(body)
            await self.reply(body, stream)
            return
        status, value = self.pages.get(path, lambda: NOT_FOUND)()
        if self.tokenizes and path == "/apply-template":
            status, value = 200, {"prompt": self._render(body)}
        if self.tokenizes and path == "/tokenize":
            status, value = 200, {"tokens": self._tokenize(body["content"])}
        await stream.send_all(
            response(value if isinstance(value, bytes) else json.dumps(value).encode(), status)
        )

    async def reply(self, body, stream):
        tokens = min(body["max_tokens"], self.most_tokens)
        said, counts = {"content": self.say(body, tokens)}, self._counts(body, tokens)
        if body.get("stream"):
            chunks = [{"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {}, said)]
            chunks.append({"choices": [{"delta": {}, "finish_reason": "length"}]})
            chunks += [{"choices": [], **counts}] * self.streams_usage
            await stream.send_all(response(events(*chunks) + b"data: [DONE]\n\n"))
        else:
            whole = {"choices": [{"message": said, "finish_reason": "length"}], **counts}
            await stream.send_all(response(json.dumps(whole).encode()))

    def _counts(self, body, tokens):
        prompt = self._tokenize(self._render(body))[: self.longest_prompt]
        cached = max((shared_length(prompt, earlier) for earlier in self.seen), default=0)
        self.seen.append(prompt)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
        if self.cache_report == "timings":
            return {"usage": usage, "timings": {"prompt_n": len(prompt) - cached}}
        if self.cache_report == "usage":
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return {"usage": usage}

    def _render(self, body):
        return body.get("prompt") or "".join(f"<{m['role']}>{m['content']}<end>" for m in body["messages"])

    def _tokenize(self, text):
        return [int.from_bytes(text[at : at + 4].encode()) for at in range(0, len(text), 4)]
