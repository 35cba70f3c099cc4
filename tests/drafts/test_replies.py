"""Guessed tokens are computed ahead where that pays, and never change what comes out."""

import random
from string import ascii_lowercase

import pytest
import trio
import trio.testing

import killcord
from killcord import CompletionRequest
from killcord.cache.operations import Export, Forget
from killcord.scheduling.scheduler import Scheduler
from killcord.testing import ScriptedBackend
from support.drafts import Erring, WithDraftModel
from support.engines import HI, Gate, assert_free, collect, until
from support.reuse import prose
from support.serving import serving

PASSAGE = prose("passage", 400)
each_memory = pytest.mark.parametrize("memory", ["attention", "window", "recurrent", "unforkable"])


def edited(prompt):
    """The prompt again with a few changes, so that most guesses are right and some are not."""
    chance = random.Random(prompt)
    return "".join("#" if chance.random() < 0.03 else letter for letter in prompt)


@each_memory
@pytest.mark.parametrize("seed", [None, 1])
async def test_a_copy_takes_few_steps_and_is_the_same_text(memory, seed):
    backend = ScriptedBackend(edited, memory=memory, drafts=True, step_seconds=0.002)
    async with killcord.open_engine(backend) as engine:
        result = await collect(engine.complete(PASSAGE, seed=seed))
        totals = engine.status().totals
        assert (result.text, result.usage.completion_tokens) == (edited(PASSAGE), 401)
        assert totals.steps < 100
        assert 200 < totals.accepted_tokens < totals.drafted_tokens
        # Wrong guesses left nothing behind.
        again = await collect(engine.complete(PASSAGE + result.text + "?", max_tokens=1))
        # A reply that ends inside a draft is rewound to that draft's start.
        assert again.usage.cached_tokens >= {"recurrent": 800 - 64, "unforkable": 396}.get(memory, 800)
        await until(lambda: backend.cells_used == engine.status().cache.cached_tokens)


@pytest.mark.parametrize(
    "options", [{"max_tokens": 100}, {"stop": PASSAGE[200:210]}, {"logprobs": 1}], ids=str
)
async def test_limits_stops_and_logprobs_hold_inside_a_draft_also_in_a_small_pool(options):
    async def choices(drafts):
        requests = [CompletionRequest(PASSAGE[index:], **options) for index in range(6)]
        backend = ScriptedBackend(edited, drafts=drafts, step_seconds=0.0005)
        async with killcord.open_engine(backend, kv_tokens=1500) as engine:
            results = await collect(engine.group(requests))
            assert bool(engine.status().totals.accepted_tokens) == drafts
        return [(one.text, one.logprobs, one.finished.tokens) for result in results for one in result.choices]

    assert await choices(True) == await choices(False)


@pytest.mark.parametrize(
    ("memory", "limit"), [*(("attention", limit) for limit in (*range(100, 106), 1000)), ("recurrent", 1000)]
)
async def test_drafts_hold_under_a_grammar_that_forces_tokens(memory, limit):
    """What is forced is now as in the prompt, so as drafted, and now not."""
    words = PASSAGE.replace(".", "").lower().split()
    prompt = "".join(f"{word}<{'and' if index % 4 else 'ant'}>" for index, word in enumerate(words))

    async def reply(drafts):
        backend = ScriptedBackend(prompt, memory=memory, drafts=drafts, step_seconds=0.0005)
        async with killcord.open_engine(backend) as engine:
            output = killcord.Regex("([^<]+<and>)+")
            result = await collect(engine.complete(prompt, output=output, max_tokens=limit, temperature=0))
            totals = engine.status().totals
            assert (totals.drafted_tokens > totals.accepted_tokens > 20) == drafts
            # The cells hold the tokens that were given, and no wrong guess.
            backend.reply = None
            after = await collect(engine.complete(prompt + result.text, max_tokens=20, temperature=0))
        return result.text, result.usage.completion_tokens, after.text

    drafted = await reply(True)
    assert drafted == await reply(False)
    assert prompt.replace("<ant>", "<and>").startswith(drafted[0])


async def test_drafts_can_be_turned_off():
    async with killcord.open_engine(ScriptedBackend(edited, drafts=True), drafts=False) as engine:
        assert (await collect(engine.complete(PASSAGE, seed=1))).text == edited(PASSAGE)
        assert engine.status().totals.drafted_tokens == 0


@each_memory
async def test_a_seed_gives_the_same_batches_whatever_the_clock_and_earlier_requests_say(memory):
    backend = WithDraftModel(ScriptedBackend(edited, memory=memory, drafts=True), Erring(drafts=True))

    async def batches(step_seconds, token_seconds):
        backend.model.step_seconds, backend.model.token_seconds = step_seconds, token_seconds
        await collect(engine.complete(PASSAGE[:150]))
        backend.model.steps.clear()
        await collect(engine.complete(PASSAGE[:150], seed=7))
        return list(backend.model.steps)

    async with killcord.open_engine(backend) as engine:
        first = await batches(0.001, 0)
        assert await batches(0, 0.0005) == first
    assert 10 < len(first) < 75


async def test_a_draft_that_pays_may_outlast_the_steps_target():
    backend = ScriptedBackend(lambda prompt: prompt, drafts=True, step_seconds=0.004, token_seconds=0.0005)
    async with killcord.open_engine(backend, step_seconds=0.001) as engine:
        await collect(engine.complete(PASSAGE))
    assert any(step.tokens >= 32 for step in list(backend.steps)[-4:])


@pytest.mark.parametrize(
    ("first", "second", "helps"),
    [
        ({}, {}, True),
        ({"namespace": "a"}, {"namespace": "a"}, True),
        ({"namespace": "a"}, {"namespace": "b"}, False),
        ({"namespace": None}, {}, False),
        ({}, {"namespace": None}, False),
    ],
    ids=str,
)
async def test_earlier_replies_help_in_their_own_namespace_alone(first, second, helps):
    async with killcord.open_engine(ScriptedBackend(PASSAGE, drafts=True, step_seconds=0.0005)) as engine:
        await collect(engine.complete("One", **first))
        assert (await collect(engine.complete("Two", **second))).text == PASSAGE
        totals = engine.status().totals
    assert totals.history_accepted > 300 if helps else totals.history_drafted == 0


async def test_earlier_replies_of_another_key_never_help():
    async with killcord.open_engine(ScriptedBackend(PASSAGE, drafts=True, step_seconds=0.0005)) as engine:
        for owner in "ab":
            await collect(engine.group([CompletionRequest("One")], owner=owner))
        assert engine.status().totals.history_drafted == 0


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("in_parts", [False, True])
async def test_a_prediction_is_drafted_from_and_accounted_for(streamed, in_parts):
    parts = [{"type": "text", "text": text} for text in (PASSAGE[:100], PASSAGE[100:])]
    fields = {"prediction": {"type": "content", "content": parts if in_parts else PASSAGE}, "seed": 1}
    fields |= {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
    async with serving(ScriptedBackend(edited(PASSAGE), drafts=True)) as server, server.openai() as client:
        reply = await client.chat.completions.create(model="", messages=HI, **fields)
        details = (
            [chunk async for chunk in reply][-1] if streamed else reply
        ).usage.completion_tokens_details
        totals, metrics = server.engine.status().totals, (await server.http.get("/metrics")).text
    assert 330 < details.accepted_prediction_tokens == totals.prediction_accepted < 400
    assert 0 < details.rejected_prediction_tokens == totals.prediction_drafted - totals.prediction_accepted
    assert f'source="prediction"}} {totals.prediction_accepted}.0' in metrics


@pytest.mark.parametrize(
    "prediction", ["text", {"type": "file"}, {"type": "content", "content": [1]}], ids=str
)
async def test_a_prediction_of_another_form_is_refused_by_name(prediction):
    async with serving(ScriptedBackend()) as server:
        response = await server.chat(prediction=prediction)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("prediction")


@pytest.mark.parametrize("prediction", ["", "z", ascii_lowercase * 100_000], ids=len)
async def test_a_useless_prediction_changes_nothing(prediction):
    async with killcord.open_engine(ScriptedBackend("Hello", drafts=True), ctx=512) as engine:
        result = await collect(engine.chat(HI, prediction=prediction, seed=1))
    assert (result.text, result.usage.accepted_prediction_tokens) == ("Hello", 0)


@each_memory
@pytest.mark.parametrize("draft_memory", ["attention", "recurrent"])
async def test_a_draft_model_computes_no_cached_prompt_again(memory, draft_memory):
    draft = Erring(memory=draft_memory, drafts=True)
    loader = WithDraftModel(ScriptedBackend(memory=memory, drafts=True), draft)
    async with killcord.open_engine(loader) as engine:
        first = await collect(engine.complete(PASSAGE * 3, max_tokens=100, seed=1))
        assert engine.status().totals.model_accepted > 50
        draft.steps.clear()
        second = await collect(engine.complete(PASSAGE * 3 + first.text + "More", max_tokens=20, seed=1))
    assert second.usage.cached_tokens > 1100
    assert (max(step.tokens for step in draft.steps) < 120) == (memory != "unforkable")


@pytest.mark.parametrize(("memory", "draft_memory"), [("attention",) * 2, ("recurrent",) * 2])
async def test_a_draft_models_cells_come_back_from_the_disk_too(memory, draft_memory, tmp_path):
    async def ask(text):
        draft = Erring(memory=draft_memory, drafts=True)
        loader = WithDraftModel(ScriptedBackend(memory=memory, drafts=True), draft)
        async with killcord.open_engine(loader, cache_dir=tmp_path) as engine:
            result = await collect(engine.complete(text, max_tokens=20, seed=1))
            assert engine.status().totals.model_accepted
        return result, draft.computed_tokens

    first, _ = await ask(PASSAGE * 5)
    second, computed = await ask(PASSAGE * 5 + first.text + "More")
    assert second.cache.tier == "disk"
    assert computed < 300


async def test_a_draft_model_that_is_too_slow_is_left_alone():
    draft = Erring(drafts=True, step_seconds=0.004)
    async with killcord.open_engine(
        WithDraftModel(ScriptedBackend(drafts=True, step_seconds=0.002), draft)
    ) as engine:
        await collect(engine.complete("One", max_tokens=100))
        assert draft.computed_tokens
        draft.steps.clear()
        await collect(engine.complete(PASSAGE, max_tokens=100))
    assert not draft.steps


@each_memory
async def test_a_hang_up_stops_a_draft_model_between_two_guesses(memory):
    gate = Gate(after=3)
    model, draft = ScriptedBackend(memory=memory, drafts=True), ScriptedBackend(drafts=True, before_step=gate)
    async with killcord.open_engine(WithDraftModel(model, draft)) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collect, engine.complete("One", seed=1))
            await gate.reached()
            computed = model.computed_tokens, len(draft.steps)
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()
                gate.open()
        assert (model.computed_tokens, len(draft.steps)) == computed
        await assert_free(engine, model)


async def test_a_seed_gives_the_same_batches_where_the_draft_model_lags_or_a_crowd_has_left():
    async def batches():
        loader.model.steps.clear()
        await collect(engine.complete(PASSAGE * 2, max_tokens=60, seed=1))
        return list(loader.model.steps)

    loader = WithDraftModel(ScriptedBackend(drafts=True), Erring(drafts=True))
    async with killcord.open_engine(loader, device_sampling=True) as engine:
        await collect(engine.complete(PASSAGE * 2, max_tokens=1, seed=1))
        first = await batches()
        await collect(engine.complete("Crowd", n=12, max_tokens=40))
        assert await batches() == first
    assert len(first) < 40


async def test_a_draft_model_without_room_is_not_asked_over_and_over():
    draft = Erring(drafts=True)
    async with killcord.open_engine(
        WithDraftModel(ScriptedBackend(drafts=True), draft), kv_tokens=2048
    ) as engine:
        await collect(engine.complete(PASSAGE * 3, max_tokens=1))
        await collect(engine.complete(PASSAGE * 3, max_tokens=150, n=4, seed=1))
    assert 0 < draft.computed_tokens <= 2 * 2048


def test_a_step_is_undone_before_what_was_asked_for_meanwhile():
    settings = killcord.Settings()
    cache = Scheduler(ScriptedBackend(memory="recurrent").load(settings, None).info, settings).cache
    cache.ledger.operations.append(export := Export(0, None))
    cache.forget_later(9)
    assert cache.take_operations() == [Forget(9), export]


async def test_a_draft_model_that_fails_costs_no_reply_anything():
    def fail(step):
        if len(draft.steps) % 7 == 0:
            raise RuntimeError("no room")

    async def text(loader):
        async with killcord.open_engine(loader) as engine:
            return (await collect(engine.complete("One", max_tokens=200, seed=1))).text

    draft = Erring(drafts=True, before_step=fail)
    assert await text(WithDraftModel(ScriptedBackend(drafts=True), draft)) == await text(ScriptedBackend())
    assert len(draft.steps) == 7
