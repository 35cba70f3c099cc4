"""Killcord beside llama-server on other models, sizes and interfaces than those of `killcord bench`.

Run it on a quiet machine: uv run python tests/benchmarks/wide.py LLAMA_SERVER [PART...]
"""

import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import psutil
import trio

import killcord
from killcord.testing.random_weights import write_random_model
from killcord_load.text.writer import TokenScale, Writer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CHAT = "/v1/chat/completions"
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}
BODIES = {
    CHAT: lambda text, limit: {"messages": [{"role": "user", "content": text}], "max_tokens": limit},
    "/v1/completions": lambda text, limit: {"prompt": text, "max_tokens": limit},
    "/v1/responses": lambda text, limit: {"input": text, "max_output_tokens": limit},
    "/v1/messages": lambda text, limit: BODIES[CHAT](text, limit),
}
WRITER = Writer(str(random.random()), TokenScale(5.05, 0))  # characters to a token of SmolLM2's


class Sides:
    """Starts both servers on a model, with as many slots and cells each."""

    def __init__(self, peer, folder):
        self._peer = peer
        self._folder = Path(folder)

    async def model(self, name):
        if name.startswith((SMOLLM, MINILM)):
            return (await killcord.fetch_model(name)).path
        shape, quant = name.split(":")
        path = self._folder / "random.gguf"
        write_random_model(path, shape, vocabulary_from=await self.model(SMOLLM), quant=quant)
        return path

    def commands(self, path, slots=16, peer_flags=("-c", "32768")):
        return (
            [self._peer, "-m", path, "-np", str(slots), "-kvu", *peer_flags],
            [sys.executable, "-m", "killcord_server", "serve", path, "--slots", str(slots)],
        )

    @contextmanager
    def running(self, path, **options):
        theirs, ours = self.commands(path, **options)
        with started(theirs) as (_, their_url), started(ours) as (_, our_url):
            yield their_url, our_url


@contextmanager
def started(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as process:
        try:
            with httpx.Client() as http:
                while not is_healthy(http, url):
                    assert process.poll() is None, f"{command} has ended"
                    time.sleep(0.02)
            yield process, url
        finally:
            process.kill()


def is_healthy(http, url):
    try:
        return http.get(f"{url}/health").status_code == 200
    except httpx.TransportError:
        return False


async def compare(name, unit, measure, sides, draw, rounds):
    """Both sides get the same input, and take turns at going first."""
    pairs = []
    for index in range(rounds):
        given, order = draw(), (0, 1) if index % 2 else (1, 0)
        figures = {side: await measure(sides[side], given) for side in order}
        pairs.append((figures[0], figures[1]))
    report(name, unit, pairs)


def report(name, unit, pairs):
    theirs, ours = (statistics.median(column) for column in zip(*pairs, strict=True))
    gains = sorted(b / a if unit == "tokens/s" else a / b for a, b in pairs)
    gain = f"{statistics.median(gains):.2f}x ({gains[0]:.2f} to {gains[-1]:.2f})"
    print(f"| {name} | {unit} | {theirs:.4g} | {ours:.4g} | {gain} |", flush=True)


async def at_once(work, inputs):
    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for given in inputs:
            nursery.start_soon(work, given)
    return time.perf_counter() - began


async def posting_seconds(url, bodies, expected):
    async def post(body):
        async with http.stream("POST", url, json=body) as response:
            assert re.search(expected, await response.aread()), response.text[-400:]

    async with httpx.AsyncClient(timeout=900) as http:
        return await at_once(post, bodies)


async def rate(server, prompts, tokens):
    """`server` is an engine, a URL, or a URL and the path of an API other than chat."""
    if isinstance(server, killcord.Engine):

        async def chat(text):
            async with server.chat(**BODIES[CHAT](text, tokens), **SAMPLING) as reply:
                assert (await reply.collect()).usage.completion_tokens == tokens

        return len(prompts) * tokens / await at_once(chat, prompts)

    url, path = server if isinstance(server, tuple) else (server, CHAT)
    count = "output_tokens" if path in ("/v1/responses", "/v1/messages") else "completion_tokens"
    fields = SAMPLING | {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [BODIES[path](text, tokens) | fields for text in prompts]
    return (
        len(prompts) * tokens / await posting_seconds(url + path, bodies, rf'"{count}":{tokens}\b'.encode())
    )


async def streams(name, sides, count, tokens=96, rounds=5):
    def draw():
        return [WRITER.question() for _ in range(count)]

    measure = partial(rate, tokens=tokens)
    await compare(f"{name}, {count} at once", "tokens/s", measure, sides, draw, rounds)


async def weights(sides):
    for name in (
        *(f"{SMOLLM}:{quant}" for quant in ("Q4_0", "BF16")),
        "wide-vocabulary:Q8_0",
        "llama-1b:Q4_0",
    ):
        with sides.running(await sides.model(name)) as urls:
            await streams(name, urls, 1, rounds=7)
            await streams(name, urls, 16, tokens=48, rounds=3)


async def crowds(sides):
    with sides.running(await sides.model(f"{SMOLLM}:Q8_0"), slots=64) as urls:
        for count in (2, 4, 8, 64):
            await streams("64 slots", urls, count, tokens=64, rounds=3)


async def interfaces(sides):
    model = await sides.model(f"{SMOLLM}:Q8_0")
    with sides.running(model) as (theirs, ours):
        async with killcord.open_engine(model) as engine:
            # Each is held against llama-server's chat API, since its Messages API drops `ignore_eos`.
            for name, interface in {"library": engine, **{path: (ours, path) for path in BODIES}}.items():
                await streams(name, (theirs, interface), 1, rounds=7)
                await streams(name, (theirs, interface), 16, tokens=48, rounds=3)


async def prompts(sides):
    async def first_token(url, text):
        return await posting_seconds(url + CHAT, [BODIES[CHAT](text, 1)], rb'"completion_tokens":1\b')

    cases = {f"{SMOLLM}:Q8_0": {100: 9, 7000: 2}, "llama-1b:Q4_0": {1000: 3}, "hybrid-93m:Q8_0": {30_000: 2}}
    for name, rounds_by_size in cases.items():
        with sides.running(await sides.model(name)) as urls:
            for size, rounds in rounds_by_size.items():
                draw = partial(WRITER.prose, size)
                await compare(f"{name}, a prompt of {size}", "s", first_token, urls, draw, rounds)


async def embeddings(sides):
    async def embed(url, texts):
        return await posting_seconds(f"{url}/v1/embeddings", [{"input": texts}], b'"embedding"')

    with sides.running(await sides.model(MINILM), peer_flags=["--embeddings"]) as urls:
        for count, size in ((1, 12), (256, 12), (48, 200)):
            draw = partial(lambda count, size: [WRITER.prose(size) for _ in range(count)], count, size)
            await compare(f"embeddings, {count} of {size} tokens", "s", embed, urls, draw, 7)


async def start_up(sides):
    def start(command):
        began = time.perf_counter()
        with started(command) as (process, url):
            httpx.post(url + CHAT, json=BODIES[CHAT]("Hi", 1), timeout=60).raise_for_status()
            return time.perf_counter() - began, psutil.Process(process.pid).memory_info().rss / 2**20

    commands = sides.commands(await sides.model(f"{SMOLLM}:Q8_0"))
    seconds, memory = zip(*(zip(*map(start, commands), strict=True) for _ in range(5)), strict=True)
    report("from the start to a first reply", "s", seconds)
    report("resident memory by then", "MiB", memory)


PARTS = {part.__name__: part for part in (weights, crowds, interfaces, prompts, embeddings, start_up)}


async def main(peer, *names):
    with tempfile.TemporaryDirectory() as folder:
        for name in names or PARTS:
            await PARTS[name](Sides(peer, folder))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
