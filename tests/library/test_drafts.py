"""Guessed tokens are computed ahead where that pays, and never change what comes out."""

import random
from collections import Counter

import numpy as np
import pytest

import killcord
from killcord import CompletionRequest
from killcord.backend.llama.loader import LlamaLoader
from killcord.drafting.drafter import Drafter
from killcord.drafting.ngrams import Guess, Odds, look_up
from killcord.testing import ScriptedBackend
from killcord.values.sequence import Prompt, Sequence
from support.engines import HI, Gate, collect, until
from support.reuse import TOLERANCE, prose

PASSAGE = prose("passage", 400)


def edited(prompt):
    """The prompt again with a few changes, so that most guesses are right and some are not."""
    chance = random.Random(prompt)
    return "".join("#" if chance.random() < 0.03 else letter for letter in prompt)


async def test_a_copy_takes_few_steps_and_is_the_same_text():
    backend = ScriptedBackend(edited, drafts=True, step_seconds=0.002)
    async with killcord.open_engine(backend) as engine:
        result = await collect(engine.complete(PASSAGE))
        totals = engine.status().totals
        assert (result.text, result.usage.completion_tokens) == (edited(PASSAGE), 401)
        assert totals.steps < 200
        assert 200 < totals.accepted_tokens < totals.drafted_tokens
        # Wrong guesses left nothing behind.
        again = await collect(engine.complete(PASSAGE + result.text, max_tokens=1))
        assert again.usage.cached_tokens == 799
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


@pytest.mark.parametrize("limit", [*range(100, 106), 1000])
async def test_drafts_hold_under_a_grammar_that_forces_tokens(limit):
    """What is forced is now as in the prompt, so as drafted, and now not."""
    words = PASSAGE.replace(".", "").lower().split()
    prompt = "".join(f"{word}<{'and' if index % 4 else 'ant'}>" for index, word in enumerate(words))

    async def reply(drafts):
        backend = ScriptedBackend(prompt, drafts=drafts, step_seconds=0.0005)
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


async def test_the_distribution_is_unchanged():
    """The model says "a" nine times in ten. Accepting or dropping guesses unfairly would shift that."""

    class Coin(ScriptedBackend):
        def step(self, chunks):
            logits = super().step(chunks)
            logits[:] = -100
            logits[:, [ord("a"), ord("b")]] = np.log([0.9, 0.1])
            return logits

    async with killcord.open_engine(Coin(drafts=True, step_seconds=0.001)) as engine:
        text = (await collect(engine.complete("a", max_tokens=6000, temperature=1, top_p=1, min_p=0))).text
        assert engine.status().totals.accepted_tokens > 2000
    pairs = Counter(text[index : index + 2] for index in range(0, 6000, 2))
    for pair, chance in {"aa": 0.81, "ab": 0.09, "ba": 0.09, "bb": 0.01}.items():
        assert abs(pairs[pair] - 3000 * chance) < 5.5 * (3000 * chance * (1 - chance)) ** 0.5


@pytest.mark.parametrize(
    ("backend", "settings", "options"),
    [({}, {"drafts": False}, {}), ({}, {}, {"seed": 1}), ({"memory": "recurrent"}, {}, {})],
    ids=["turned off", "seeded", "cannot roll back"],
)
async def test_where_there_are_no_drafts(backend, settings, options):
    async with killcord.open_engine(ScriptedBackend(edited, drafts=True, **backend), **settings) as engine:
        assert (await collect(engine.complete(PASSAGE, **options))).text == edited(PASSAGE)
        assert engine.status().totals.drafted_tokens == 0


@pytest.mark.parametrize(
    ("right", "slowdown", "sizes"),
    [
        (True, lambda drafted: 1 + drafted / 50, {31}),
        (True, lambda drafted: 1 + drafted, {0}),
        (True, lambda drafted: 1.5 if drafted <= 7 else 20, {7}),
        (False, lambda drafted: 1.5, {0}),
    ],
    ids=["cheap", "linear", "a cliff", "always wrong"],
)
def test_the_length_follows_measured_cost_and_acceptance(right, slowdown, sizes):
    sequence = Sequence(Prompt.raw(np.arange(200, dtype=np.int32) % 100), 100)
    sequence.computed = sequence.length - 1
    drafter, guess, chosen = Drafter(64), look_up(sequence), []
    for _ in range(60):
        chosen.append(drafted := drafter.choose({sequence: guess}, 1, slack=30).total())
        drafter.learn_cost(1, drafted, slowdown(drafted))
        drafter.learn_odds(sequence, guess, guess.tokens(sequence, 1 + drafted).tolist() if right else [-1])
    assert Counter(chosen[30:]).most_common(1)[0][0] in sizes


def test_what_follows_a_wrong_guess_says_nothing_of_the_odds():
    brief, long, guess = Odds(), Odds(), Guess(0, 3)
    brief.learn(guess, [True, False])
    long.learn(guess, [True, False, False, True, False, False])
    assert brief.chances(guess, 10) == long.chances(guess, 10)


def test_one_streams_draft_does_not_slow_a_crowd():
    sequence = Sequence(Prompt.raw(np.arange(200, dtype=np.int32) % 100), 100)
    sequence.computed = sequence.length - 1
    assert not Drafter(64).choose({sequence: look_up(sequence)}, 16, slack=30)


async def test_a_real_model_gives_the_same_logprobs_after_right_and_wrong_guesses(tiny_model):
    # Two letters, one of them likelier, keep a random model repeating itself most of the time.
    options = {"logit_bias": {ord("a"): 100, ord("b"): 99}, "logprobs": 0, "min_p": 0, "top_p": 1}
    async with killcord.open_engine(LlamaLoader(tiny_model("tiny-llama")), threads=1) as engine:
        (choice,) = (await collect(engine.complete("a" * 50, max_tokens=400, **options))).choices
        totals = engine.status().totals
        assert 0 < totals.accepted_tokens < totals.drafted_tokens
        for index in (100, 250, 399):
            forced = {"logit_bias": {choice.logprobs[index].token: 100}, "logprobs": 0, "namespace": None}
            cold = await collect(engine.complete("a" * 50 + choice.text[:index], max_tokens=1, **forced))
            expected = cold.choices[0].logprobs[0].logprob
            assert choice.logprobs[index].logprob == pytest.approx(expected, abs=TOLERANCE)


async def test_a_lone_prompt_takes_long_steps_until_a_newcomer_interrupts_one():
    gate = Gate()
    backend = ScriptedBackend(interruptible=True, token_seconds=0.001, before_step=gate)
    async with killcord.open_engine(backend) as engine:
        async with engine.complete(prose(1, 1000), max_tokens=5) as long:
            await gate.reached()
            async with engine.chat(HI, max_tokens=1) as short:
                gate.open()
                await short.collect()
            text = (await long.collect()).text
        assert [step.sizes[0] for step in backend.steps][:2] == [512, 21]
        assert max(step.tokens for step in list(backend.steps)[1:]) <= 128
        backend.token_seconds = 0
        assert text == (await collect(engine.complete(prose(1, 1000), max_tokens=5, namespace=None))).text
