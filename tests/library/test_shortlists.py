"""Sampling on the device, which llama.cpp's CPU backend can do too."""

from contextlib import closing

import pytest
import trio

import killcord
from killcord.backend.llama.loader import LlamaLoader
from killcord.scheduling.tuning import SHORTLIST_PATIENCE as PATIENCE
from killcord.testing import ScriptedBackend
from support.engines import HI, collect, until

CROWD = 12


class Watched:
    """A loader whose backend tells how each step was asked for."""

    def __init__(self, loader):
        self.loader = loader
        self.shortlisted = 0

    def load(self, settings, report):
        backend = self.loader.load(settings, report)
        shortlist = backend.shortlist

        def counted(chunks):
            self.shortlisted += 1
            return shortlist(chunks)

        backend.shortlist = counted
        return backend


async def crowd_texts(loader, **settings):
    texts = {}

    async def ask(engine, index):
        options = {"seed": index, "temperature": index % 3, "ignore_eos": True, "max_tokens": 3 * PATIENCE}
        texts[index] = (await collect(engine.complete(f"Story {index}:", **options))).text

    async with killcord.open_engine(loader, **settings) as engine, trio.open_nursery() as nursery:
        for index in range(CROWD):
            nursery.start_soon(ask, engine, index)
    return texts


async def test_a_crowd_says_the_same_with_shortlists():
    with_them, without = (Watched(ScriptedBackend(step_seconds=0.002)) for _ in range(2))
    assert await crowd_texts(with_them, device_sampling=True) == await crowd_texts(without)
    assert with_them.shortlisted > without.shortlisted == 0


async def test_a_real_crowd_goes_on_rightly_across_both_changes(smollm):
    watched = Watched(LlamaLoader(smollm))
    counting = " ".join(map(str, range(10, 30)))
    expected = " " + " ".join(map(str, range(30, 100)))
    async with killcord.open_engine(watched, device_sampling=True, drafts=False) as engine:
        lengths = [3 * PATIENCE] * CROWD + [5 * PATIENCE]

        async def count(length):
            reply = await collect(engine.complete(counting, temperature=0, max_tokens=length))
            assert reply.text == expected[:length]  # a token for each character

        async with trio.open_nursery() as nursery:
            for length in lengths:
                nursery.start_soon(count, length)
    assert 0 < watched.shortlisted < 4 * PATIENCE


@pytest.mark.parametrize(
    "options", [{"logprobs": 2}, {"output": killcord.Regex("north")}, {"logit_bias": {33: 100}}], ids=str
)
async def test_a_request_that_needs_whole_rows_gets_them_in_a_crowd(options):
    watched = Watched(ScriptedBackend(step_seconds=0.001))
    async with killcord.open_engine(watched, device_sampling=True) as engine, trio.open_nursery() as nursery:
        alone = await collect(engine.chat(HI, max_tokens=12, temperature=0, **options))
        for index in range(CROWD):
            nursery.start_soon(collect, engine.complete(str(index), ignore_eos=True))
        await until(lambda: watched.shortlisted)
        beside = await collect(engine.chat(HI, max_tokens=12, temperature=0, **options))
        nursery.cancel_scope.cancel()
    assert (beside.text, beside.choices[0].logprobs) == (alone.text, alone.choices[0].logprobs)


async def test_a_few_streams_keep_whole_rows_for_their_drafts():
    watched = Watched(ScriptedBackend("ab" * 200, drafts=True))
    async with killcord.open_engine(watched, device_sampling=True) as engine:
        await collect(engine.chat(HI))
        assert engine.status().totals.accepted_tokens > 0
    assert watched.shortlisted == 0


async def test_a_stream_that_outlives_the_crowd_drafts_only_once_rows_are_whole_again():
    watched = Watched(ScriptedBackend("ab" * 400, drafts=True, step_seconds=0.001))
    requests = [killcord.CompletionRequest(str(index), max_tokens=4 * PATIENCE) for index in range(CROWD)]
    async with killcord.open_engine(watched, device_sampling=True) as engine:
        *_, last = await collect(engine.group([*requests, killcord.CompletionRequest("last")]))
        assert engine.status().totals.accepted_tokens > 100
    assert (last.text, watched.shortlisted > PATIENCE) == ("ab" * 400, True)


def test_too_few_slots_for_a_crowd_cost_no_memory_for_shortlists(tiny_model):
    settings = killcord.Settings(slots=4, device_sampling=True)
    with closing(LlamaLoader(tiny_model("tiny-llama")).load(settings, lambda progress: None)) as backend:
        assert not backend.info.shortlists
