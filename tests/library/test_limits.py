"""No runaway, no silent cut, a bounded queue, and a full pool that fails nobody."""

import logging
import math
from contextlib import AsyncExitStack

import pytest

import killcord
from killcord import CompletionRequest
from killcord.testing import ScriptedBackend
from support.engines import HI, assert_free, collect


async def finish_of(scope):
    finished = (await collect(scope)).choices[0].finished
    return finished.reason, finished.cause, finished.usage.completion_tokens


async def test_an_endless_reply_ends_at_the_default_cap(caplog):
    caplog.set_level(logging.INFO, "killcord")
    async with killcord.open_engine(ScriptedBackend()) as engine:
        assert await finish_of(engine.chat(HI)) == ("length", "default_cap", 8192)
    assert "cause=default_cap" in caplog.text


@pytest.mark.parametrize("period", [1, 7, 128])
async def test_a_reply_that_only_repeats_itself_ends_sooner(period, caplog):
    caplog.set_level(logging.INFO, "killcord")
    script = ["lead-in"] * 10 + [f"{index % period} " for index in range(9000)]
    async with killcord.open_engine(ScriptedBackend(script)) as engine:
        assert await finish_of(engine.chat(HI)) == ("length", "repetition", 10 + 1024)
        assert await finish_of(engine.chat(HI, max_tokens=2000)) == ("length", "max_tokens", 2000)
    assert "cause=repetition" in caplog.text


async def test_a_long_cycle_is_left_alone():
    async with killcord.open_engine(ScriptedBackend([f"{index % 129} " for index in range(2000)])) as engine:
        assert await finish_of(engine.chat(HI)) == ("stop", "end_of_turn", 2001)


async def test_the_longest_prompt_is_served_and_one_token_more_is_refused():
    async with killcord.open_engine(ScriptedBackend(), ctx=100) as engine:
        assert await finish_of(engine.complete("x" * 99)) == ("length", "context_full", 1)
        assert await finish_of(engine.complete("x" * 10, max_tokens=32000)) == ("length", "context_full", 90)
        with pytest.raises(killcord.PromptTooLong, match=r"has 100 tokens.* 100 tokens"):
            await collect(engine.complete("x" * 100))
        with pytest.raises(killcord.PromptTooLong, match=r"more than \d+ tokens.* 100 tokens"):
            await collect(engine.complete("x " * 5_000_000))
        assert engine.status().totals.started == 2


@pytest.mark.parametrize(
    ("trained", "settings", "ctx"),
    [(8192, {}, 8192), (10**6, {}, 32768), (8192, {"kv_tokens": 1000}, 1000), (8192, {"ctx": 9000}, 8192)],
)
async def test_the_longest_request_fits_the_model_and_the_pool(trained, settings, ctx):
    async with killcord.open_engine(ScriptedBackend(trained_ctx=trained), **settings) as engine:
        assert engine.info.ctx == ctx


async def test_the_queue_is_bounded():
    backend = ScriptedBackend(step_seconds=0.005)
    async with killcord.open_engine(backend, slots=2, queue=3) as engine:
        async with AsyncExitStack() as stack:
            for _ in range(5):
                await stack.enter_async_context(engine.chat(HI))
            with pytest.raises(killcord.QueueFull, match="2 slots and 3 places"):
                await collect(engine.chat(HI))
        await assert_free(engine, backend)


async def test_requests_that_outgrow_the_pool_together_all_finish_unchanged():
    requests = [CompletionRequest(f"prompt {index}", max_tokens=700) for index in range(4)]
    async with killcord.open_engine(ScriptedBackend(), kv_tokens=1000) as engine:
        together = await collect(engine.group(requests))
        alone = [await collect(engine.generate(request)) for request in requests]
    assert [result.text for result in together] == [result.text for result in alone]
    assert {len(result.text) for result in together} == {700}


@pytest.mark.parametrize(
    "option",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_k": -2},
        {"top_p": 1.5},
        {"min_p": 2},
        {"repeat_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": math.inf},
        {"logit_bias": {1: 101}},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {5000: 1}},
        {"seed": 1.5},
        {"stop": ["a"] * 65},
        {"stop": [1]},
        {"stop": "a" * 2000},
        {"n": 0},
        {"logprobs": True},
        {"logprobs": 21},
    ],
    ids=str,
)
async def test_a_bad_option_is_refused_by_name(option):
    (name,) = option
    async with killcord.open_engine(ScriptedBackend()) as engine:
        with pytest.raises(killcord.InvalidRequest, match=name) as refusal:
            await collect(engine.chat(HI, **option))
    assert refusal.value.field == name


@pytest.mark.parametrize(
    "prompt", ["", [], [-1], [1024], [2**40], ["a"], [1.0], b"bytes", None, "\ud83d"], ids=ascii
)
async def test_a_bad_prompt_never_reaches_the_backend(prompt):
    backend = ScriptedBackend()
    async with killcord.open_engine(backend) as engine:
        with pytest.raises(killcord.InvalidRequest, match="prompt"):
            await collect(engine.complete(prompt))
    assert not backend.steps


@pytest.mark.parametrize(
    "settings",
    [{"slots": 0}, {"slots": 257}, {"ctx": 99, "kv_tokens": 10}, {"kv_type": "q3"}]
    + [{switch: "off"} for switch in ("flash_attention", "device_sampling", "drafts")],
)
async def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(killcord.InvalidSettings, match=next(iter(settings))):
        await collect(killcord.open_engine(ScriptedBackend(), **settings))
