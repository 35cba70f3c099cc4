"""Reuse of prompts, on every kind of memory."""

import pytest
import trio

import killcord
from killcord.cache.checkpoints import NEAR
from support.engines import Gate, collect, until, user
from support.reuse import TOLERANCE, length_of, probing, prose, turns

SYSTEM = prose("system", 600)
OPENING = len("assistant\n") + 1  # of the reply


async def test_only_what_follows_the_nearest_boundary_is_computed(model):
    async with probing(model) as probe:

        async def reuses(messages, at_least):
            before = probe.totals.prompt_tokens
            result = await probe.checked(messages)
            usage = result.usage
            assert usage.cached_tokens >= at_least
            cold_run = usage.prompt_tokens
            assert probe.totals.prompt_tokens - before - cold_run == usage.prompt_tokens - usage.cached_tokens
            return result.text

        first = turns(SYSTEM, prose(1, 80))
        reply = await reuses(first, 0)
        assert await reuses(first, length_of(first)) == reply  # repeat

        second = turns(SYSTEM, prose(1, 80), reply, prose(2, 80))
        reasoning = await reuses(second, length_of(first) + OPENING + len(reply) - 1)  # append

        third = [*second, {"role": "assistant", "content": reasoning[6:].upper()}, *user(prose(3, 80))]
        await reuses(third, length_of(second))  # replay without the reasoning

        edited = [*third[:-1], *user(prose(4, 80))]
        reply = await reuses(edited, length_of(third[:-1]))  # edit the last message

        await reuses(turns(SYSTEM, prose(5, 80)), length_of(first[:1]))  # a new chat

        await reuses(turns("Write a title.", prose(1, 80)), 0)  # a title request in between
        await reuses(
            [*edited, {"role": "assistant", "content": reply}, *user("More.")], length_of(edited) + OPENING
        )
        assert probe.totals.full_recomputations == 0


async def test_the_comparison_with_a_cold_run_can_fail(model):
    """Fork from a conversation that differs in one token, and the logits show it."""
    async with probing(model) as probe:
        step = probe.recorder.backend.step

        def with_one_wrong_token(chunks):
            (chunk,) = chunks
            if chunk.start <= 590 < chunk.start + len(chunk.tokens):
                tokens = chunk.tokens.copy()
                tokens[590 - chunk.start] += 1
                chunk = chunk._replace(tokens=tokens)
            return step([chunk])

        probe.recorder.backend.step = with_one_wrong_token
        await probe.ask(turns(SYSTEM, "one"))
        probe.recorder.backend.step = step
        assert (await probe.distance_from_cold(turns(SYSTEM, "two")))[1] > 3 * TOLERANCE


async def test_a_document_inside_one_message_is_not_computed_from_the_third_question_on(model):
    document = prose("document", 2000)
    openings = ["What does the text say about", "What does the text say on", "Why", "Who", "What"] * 2
    async with probing(model) as probe:
        for index, opening in enumerate(openings):
            result = await probe.checked(user(f"{document}\n{opening} {prose(index, 150)}"))
            if index >= 2:
                assert result.usage.cached_tokens >= len(document) - (64 if index == 2 else NEAR)


async def test_a_long_conversation_keeps_its_spacing(new_model):
    """Side by side, since each engine is slow and takes only one core."""
    async with trio.open_nursery() as nursery:
        for client in ("appends", "drops the reasoning", "edits its last message"):
            nursery.start_soon(check_spacing, new_model(), client)


async def check_spacing(model, client):
    async with probing(model, checkpoint_step=400) as probe:
        history = [SYSTEM]
        for turn in range(100):
            note = prose(-turn, 40) if client == "edits its last message" else ""
            reply = (await probe.ask(turns(*history, prose(turn, 30) + note), max_tokens=6)).text
            history += [prose(turn, 30), reply.upper() if client == "drops the reasoning" else reply]
        conversation = turns(*history)

        cache = probe.engine._runtime.worker._scheduler.cache
        if cache.checkpoints:
            latest = max(cache.idle.parked, key=lambda entry: entry.arrival)
            positions = [
                checkpoint.position for _, checkpoint in cache.checkpoints.along(latest, latest.held)
            ]
            assert len(positions) <= length_of(conversation) / 400 + 8, client
        # Wherever a retry branches off, a checkpoint is less than a step and a turn away.
        for end in (160, 120, 80, 40, 10, 2):
            retry = [*conversation[: end - 1], *user("Another question.")]
            assert (await probe.ask(retry)).usage.cached_tokens > length_of(retry[:-1]) - 400 - 70, client


async def test_fifty_chats_level_off_under_a_small_budget(model):
    async with probing(model) as probe:
        await probe.ask(turns(SYSTEM, "Hi"))
        cache = probe.engine.status().cache
        await until(lambda: probe.engine.status().cache.checkpoint_bytes or not cache.checkpoints)
        budget = 2 * probe.engine.status().cache.checkpoint_bytes
    async with probing(model, checkpoint_bytes=budget, kv_tokens=4096) as probe:
        for chat in range(50):
            await probe.ask(turns(prose(chat, 700), "Hi", "Hello", prose(-chat, 100)))
            cache = probe.engine.status().cache
            assert cache.checkpoint_bytes <= budget
            assert cache.running_tokens + cache.cached_tokens <= 4096
        again = await probe.checked(turns(prose(49, 700), "Hi", "Hello", "Something else."))
        assert again.usage.cached_tokens > 700


async def test_two_requests_that_each_grow_to_most_of_the_pool_both_finish(model):
    async with probing(model, kv_tokens=1024) as probe:
        options = probe.options | {"max_tokens": 620, "temperature": 1, "seed": 5, "logprobs": 0}
        requests = [killcord.CompletionRequest(prose(index, 100), **options) for index in range(2)]
        together = await collect(probe.engine.group(requests))
        assert [result.usage.completion_tokens for result in together] == [620, 620]
        assert probe.totals.pauses == 1

        # The paused one went on with the right memory: a cold run of its tokens gives the same odds.
        (choice,) = together[1].choices
        prompt = await probe.engine.tokenize(requests[1].prompt) + list(choice.finished.tokens[:-1])
        forced = {"logit_bias": {choice.finished.tokens[-1]: 100}, "max_tokens": 1, "namespace": None}
        cold = await collect(probe.engine.complete(prompt, **options | forced | {"temperature": 0}))
        assert cold.choices[0].logprobs[0].logprob == pytest.approx(
            choice.logprobs[-1].logprob, abs=TOLERANCE
        )


async def test_the_finished_part_of_an_abandoned_prefill_is_reused(model):
    messages = user(prose("long", 4000))
    async with probing(model) as probe:
        gate = probe.recorder.before_step = Gate(after=3)
        async with probe.engine.chat(messages):
            await gate.reached()
            (finished_part,) = (request.computed_tokens for request in probe.engine.status().requests)
            trio.lowlevel.current_trio_token().run_sync_soon(gate.open)
        assert 0 < finished_part <= (await probe.checked(messages)).usage.cached_tokens < 4000


@pytest.mark.parametrize("inside_a_message", [False, True])
async def test_eight_requests_on_one_cold_prefix_compute_it_once(model, inside_a_message):
    questions = [f"{index} {prose(index, 30)}" for index in range(8)]
    chats = [
        user(SYSTEM + question) if inside_a_message else turns(SYSTEM, question) for question in questions
    ]
    async with probing(model) as probe:
        results = await collect(
            probe.engine.group(killcord.ChatRequest(chat, **probe.options) for chat in chats)
        )
        assert sorted(result.usage.cached_tokens > len(SYSTEM) for result in results) == [False] + [True] * 7
        assert probe.totals.prompt_tokens < len(SYSTEM) + 8 * 60
        for chat, result in zip(chats, results, strict=True):
            assert (await probe.checked(chat)).text == result.text


async def test_choices_share_their_prompt(model):
    async with probing(model) as probe:
        result = await probe.ask(turns(SYSTEM, "Hi"), n=20)
        assert len({choice.text for choice in result.choices}) == 1
        assert probe.totals.prompt_tokens <= result.usage.prompt_tokens + 19 * OPENING


async def test_a_follower_carries_on_where_the_leader_hung_up(model):
    messages = user(prose("long", 4000))
    async with probing(model) as probe, trio.open_nursery() as nursery:
        gate = probe.recorder.before_step = Gate(after=3)
        async with probe.engine.chat(messages):
            await gate.reached()
            nursery.start_soon(probe.ask, messages)
            await until(lambda: probe.totals.started == 2)
            trio.lowlevel.current_trio_token().run_sync_soon(gate.open)
        await until(lambda: probe.totals.finished == 1)
        assert probe.totals.prompt_tokens == length_of(messages) + OPENING
