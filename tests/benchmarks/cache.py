"""What the cache costs: its bookkeeping at a large scale, and a stream's speed beside a full one.

Run it on a quiet machine: uv run python tests/benchmarks/cache.py
"""

import random
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import trio

import killcord
from killcord.cache.operations import Save
from killcord.cache.prefixes import PrefixCache
from killcord.testing import ScriptedBackend
from killcord.values.sequence import Prompt, Sequence
from killcord_server.serve_command import DEFAULT_MODEL

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.engines import collect
from support.reuse import prose, turns

CONVERSATIONS, PROMPT_TOKENS, TURN = 200, 100_000, 500


def bookkeeping(needs_checkpoints, shared):
    """Milliseconds in the cache for each further turn of one of the cached conversations."""
    chance = np.random.default_rng(0)
    settings = killcord.Settings(checkpoint_bytes=2**30)
    model = ScriptedBackend().load(settings, None).info
    cache = PrefixCache(
        replace(model, kv_tokens=2**25, needs_checkpoints=needs_checkpoints), settings, lambda *_: 1
    )

    def serve(tokens, arrival):
        starts = tuple(range(0, len(tokens), TURN))
        sequence = Sequence(Prompt(tokens, len(tokens) - 4, starts, starts[-1]), 1)
        sequence.arrival = arrival
        began = time.perf_counter()
        cache.enter(sequence)
        cache.match(sequence)  # the scheduler asks on arrival, and again at its turn
        match = cache.match(sequence)
        assert cache.fits([], (sequence, match))
        sequence.admit(match.shared, match.length, cache.start(sequence, match))
        while sequence.pending:
            sequence.computed = min(cache.next_stop(sequence), sequence.length)
            cache.advance(sequence)
        cache.leave(sequence)
        for operation in cache.take_operations():
            if isinstance(operation, Save):
                cache.saved(operation.checkpoint, b"state")
        return 1000 * (time.perf_counter() - began)

    def text(length):
        return chance.integers(0, 50_000, length, np.int32)

    # Each branches off the common text somewhere else, which makes the tree as deep as it can be.
    common = text(shared)
    cuts = [shared - index * shared // (2 * CONVERSATIONS) for index in range(CONVERSATIONS)]
    conversations = [np.concatenate([common[:cut], text(PROMPT_TOKENS - cut)]) for cut in cuts]
    for arrival, tokens in enumerate(conversations):
        serve(tokens, arrival)
    assert cache.status().entries == CONVERSATIONS
    return [
        serve(np.concatenate([old, text(TURN)]), CONVERSATIONS + i) for i, old in enumerate(conversations)
    ]


async def through_the_engine(memory):
    """The same through the engine, on conversations that share most of their text."""
    seconds = [0.0]

    def timed(method):
        def call(*arguments, **options):
            began = time.perf_counter()
            result = method(*arguments, **options)
            seconds[-1] += time.perf_counter() - began
            return result

        return call

    system = prose("system", PROMPT_TOKENS - TURN)
    backend = ScriptedBackend("Yes.", memory=memory, trained_ctx=2**17)
    async with killcord.open_engine(backend, ctx=2**17, kv_tokens=2**19) as engine:
        cache = engine._runtime.worker._scheduler.cache
        for name in (
            "enter",
            "match",
            "fits",
            "start",
            "next_stop",
            "make_room",
            "advance",
            "leave",
            "saved",
        ):
            setattr(cache, name, timed(getattr(cache, name)))
        for more in ([], ["Yes.", "And then?"]):
            for index in range(CONVERSATIONS):
                seconds.append(0.0)
                await collect(engine.chat(turns(system, prose(index, TURN), *more)))
        assert engine.status().cache.entries >= CONVERSATIONS
    return [1000 * one for one in seconds[-CONVERSATIONS:]]


def show(label, times):
    print(f"{label}: median {statistics.median(times):.2f} ms, 99th percentile {sorted(times)[197]:.2f} ms")


async def stream_rate(engine):
    prompt = [random.randrange(1000, 20_000) for _ in range(12)]
    began = time.perf_counter()
    async with engine.complete(prompt, max_tokens=100, ignore_eos=True) as reply:
        await reply.collect()
    return 100 / (time.perf_counter() - began)


async def beside_a_full_cache():
    async with killcord.open_engine(DEFAULT_MODEL) as engine:
        empty = statistics.median([await stream_rate(engine) for _ in range(7)])
        while engine.status().cache.cached_tokens < engine.info.kv_tokens - 300:
            async with engine.complete(
                [random.randrange(1000, 20_000) for _ in range(600)], max_tokens=1
            ) as reply:
                await reply.collect()
        cached = engine.status().cache.cached_tokens
        full = statistics.median([await stream_rate(engine) for _ in range(7)])
    print(f"one stream: {empty:.0f} tokens/s on an empty cache, {full:.0f} beside {cached} cached tokens")


if __name__ == "__main__":
    for needs_checkpoints in (False, True):
        for shared in (0, 90_000):
            show(f"{needs_checkpoints=}, {shared=}", bookkeeping(needs_checkpoints, shared))
    for memory in ("attention", "recurrent"):
        show(f"scripted {memory}", trio.run(through_the_engine, memory))
    trio.run(beside_a_full_cache)
