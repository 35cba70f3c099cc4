"""Idle tokens that round a batch up."""

import numpy as np
import pytest
import trio

import killcord
from killcord.backend.llama.context import LlamaBackend
from killcord.backend.llama.loader import LlamaLoader
from killcord.scheduling.cost import StepCost
from killcord.scheduling.decode_steps import Padding
from support.engines import collect
from support.reuse import probing, prose, turns


def batches(padding, streams, cost, steps):
    sizes = []
    for _ in range(steps):
        sizes.append(size := streams + padding.fillers_for(streams))
        padding.learn(streams, size > streams, cost(size))
    return sizes


def in_fours(size):
    return 1.2 * (size // 4) + size % 4


def linear(size):
    return 1 + size


@pytest.mark.parametrize(
    ("streams", "cost", "best"),
    [
        (1, in_fours, 1),
        (3, in_fours, 4),
        (5, in_fours, 5),
        (14, in_fours, 16),
        (8, in_fours, 8),
        (7, linear, 7),
    ],
)
def test_the_quicker_size_is_found_and_the_other_seldom_tried(streams, cost, best):
    sizes = batches(Padding(), streams, cost, 1000)
    assert sizes.count(best) >= 985


def test_one_disturbed_step_does_not_decide():
    for disturbed in range(12):
        delays = iter([100] * (step == disturbed) for step in range(100))
        sizes = batches(Padding(), 7, lambda size, delays=delays: linear(size) + sum(next(delays)), 100)
        assert set(sizes[20:]) == {7}


def test_a_change_of_costs_is_followed():
    padding = Padding()
    assert batches(padding, 7, in_fours, 1000).count(8) > 900
    assert batches(padding, 7, linear, 1000)[500:].count(7) > 490


@pytest.mark.parametrize("shape", ["tiny-llama", "tiny-gemma3", "tiny-qwen35", "tiny-mamba"])
@pytest.mark.parametrize("seed", [None, 1])
async def test_fillers_change_no_logits_and_stay_away_from_a_seed(tiny_model, monkeypatch, shape, seed):
    async def logprobs(prompt, into):
        # The bias holds the tokens fixed, and logprobs are those before it.
        options = {"max_tokens": 60, "logprobs": 0, "logit_bias": {ord(prompt[0]): 100}, "namespace": None}
        reply = await collect(engine.complete(prompt, seed=seed, **options))
        into[prompt] = [one.logprob for one in reply.choices[0].logprobs]

    def step(backend, chunks, step=LlamaBackend.step):
        fillers.extend(chunk for chunk in chunks if chunk.sequence_id in backend.info.filler_ids)
        return step(backend, chunks)

    monkeypatch.setattr(LlamaBackend, "step", step)
    monkeypatch.setattr(Padding, "fillers_for", lambda _, streams: -streams % 4 * (streams > 1))
    prompts, alone, together, fillers = ["a boat", "the wind", "of late"], {}, {}, []
    async with killcord.open_engine(tiny_model(shape)) as engine:
        for prompt in prompts:
            await logprobs(prompt, alone)
        async with trio.open_nursery() as nursery:
            for prompt in prompts:
                nursery.start_soon(logprobs, prompt, together)
    assert bool(fillers) == (seed is None)
    for prompt in prompts:
        np.testing.assert_allclose(together[prompt], alone[prompt], atol=0.01)


@pytest.mark.parametrize("shape", ["tiny-llama", "tiny-gemma3"])
async def test_a_short_turn_deep_in_a_conversation_is_filled_to_a_tile_and_keeps_its_logits(
    tiny_model, monkeypatch, shape
):
    def seconds(cost, load):
        return 1e-5 * load.tokens + 1e-7 * load.prompt_depth * (3 if load.tokens < 64 else 1)

    monkeypatch.setattr(StepCost, "seconds", seconds)
    monkeypatch.setattr(StepCost, "learn", lambda *_: None)
    async with probing(LlamaLoader(tiny_model(shape))) as probe:
        first = await probe.ask(turns(prose("system", 1500), "Hi"))
        batches = []
        probe.recorder.before_step = lambda chunks: batches.append([len(chunk.tokens) for chunk in chunks])
        await probe.checked(turns(prose("system", 1500), "Hi", first.text, prose("more", 35)))
    assert any(len(batch) == 2 and sum(batch) == 64 for batch in batches[:3])
