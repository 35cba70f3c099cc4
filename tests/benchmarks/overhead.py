"""What the server costs over bare llama.cpp, what a hang-up costs a newcomer, and what idling costs.

Run it on a quiet machine: uv run python tests/benchmarks/overhead.py [MODEL]
"""

import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import httpx
import llama_cpp
import numpy as np
import psutil
import trio

from killcord import Settings
from killcord.backend.llama.batch import Batch
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from killcord_server.serve_command import DEFAULT_MODEL

ROUNDS = 13
TOKENS = {1: 200, 16: 128}
PROMPT_TOKENS = 12


def random_prompt(length):
    return [random.randrange(1000, 20_000) for _ in range(length)]


def bare_rate(model, streams):
    """Tokens a second of nothing but `llama_process`, with the server's own context settings."""
    backend = LlamaLoader(model).load(Settings(), lambda progress: None)

    def filled(start, length):
        batch, tokens = Batch(backend._context), np.array(random_prompt(length), np.int32)
        batch.fill([Chunk(index, start, tokens, True, 0) for index in range(streams)])
        return batch

    batches = [
        filled(0, PROMPT_TOKENS),
        *(filled(PROMPT_TOKENS + step, 1) for step in range(TOKENS[streams] - 1)),
    ]
    began = time.perf_counter()
    for batch in batches:
        assert not llama_cpp.llama_process(
            backend._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch.handle
        )
        llama_cpp.llama_synchronize(backend._context)
    seconds = time.perf_counter() - began
    for batch in batches:
        batch.close()
    backend.close()
    return streams * TOKENS[streams] / seconds


def completion(length, max_tokens, stream=True):
    return {"prompt": random_prompt(length), "max_tokens": max_tokens, "ignore_eos": True, "stream": stream}


async def served_rate(http, streams):
    """From sending the requests to the end of the last stream, so with the prompts, as `bare_rate` is."""

    async def read():
        body = completion(PROMPT_TOKENS, TOKENS[streams]) | {"stream_options": {"include_usage": True}}
        async with http.stream("POST", "/v1/completions", json=body) as response:
            assert f'"completion_tokens":{TOKENS[streams]},'.encode() in await response.aread()

    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for _ in range(streams):
            nursery.start_soon(read)
    return streams * TOKENS[streams] / (time.perf_counter() - began)


async def first_token_seconds(http):
    began = time.perf_counter()
    async with http.stream("POST", "/v1/completions", json=completion(30, 1)) as response:
        assert response.status_code == 200
        return time.perf_counter() - began


async def wait_after_hang_up(http, prompt_length, stream):
    async with trio.open_nursery() as leavers:
        for _ in range(16):
            body = completion(prompt_length, 2000, stream)
            leavers.start_soon(lambda body=body: http.post("/v1/completions", json=body))
        await trio.sleep(random.uniform(1.5, 2.5))
        leavers.cancel_scope.cancel()
    return await first_token_seconds(http)


async def measure(model, url, server, elsewhere):
    async with httpx.AsyncClient(base_url=url, timeout=120) as http:
        await served_rate(http, 16)
        for streams in TOKENS:
            pairs = []
            for _ in range(ROUNDS):
                pairs.append(
                    (elsewhere.submit(bare_rate, model, streams).result(), await served_rate(http, streams))
                )
            bare, served = (statistics.median(column) for column in zip(*pairs, strict=True))
            ratios = sorted(ours / limit for limit, ours in pairs)
            print(
                f"{streams} streams: {served:.0f} tokens/s served, {bare:.0f} bare; "
                f"ratio {statistics.median(ratios):.0%} ({ratios[0]:.0%} to {ratios[-1]:.0%})"
            )

        idle = statistics.median([await first_token_seconds(http) for _ in range(ROUNDS)])
        print(f"first token on an idle server: {idle * 1000:.0f} ms")
        for phase, case in {
            "streamed": (12, True),
            "unstreamed": (12, False),
            "prefill": (3000, True),
        }.items():
            extra = [1000 * (await wait_after_hang_up(http, *case) - idle) for _ in range(ROUNDS)]
            print(
                f"after 16 hang-ups, {phase}: {statistics.median(extra):+.0f} ms, worst {max(extra):+.0f} ms"
            )

    await trio.sleep(5)
    before = sum(server.cpu_times()[:2])
    await trio.sleep(10)
    print(f"CPU time in 10 idle seconds: {1000 * (sum(server.cpu_times()[:2]) - before):.0f} ms")


def main(model=DEFAULT_MODEL):
    command = [
        sys.executable,
        "-m",
        "killcord_server",
        "serve",
        model,
        "--no-drafts",  # with which a lone stream can outrun the bare loop
        "--port",
        "0",
        "--log-level",
        "warning",
    ]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere,
    ):
        try:
            url = next(line for line in server.stdout if line.startswith("Serving on")).split()[2]
            trio.run(measure, model, url, psutil.Process(server.pid), elsewhere)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
