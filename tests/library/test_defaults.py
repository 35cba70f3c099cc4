"""Sampling values come from the request, then from the model, and then from us."""

import pytest

import killcord
from killcord import OneOf, Regex
from killcord.testing import ScriptedBackend
from support.engines import HI, collect
from support.serving import serving

# Three tokens that are about as likely as each other, of which "a" is the likeliest.
EVEN = {"logit_bias": {ord("a"): 100, ord("b"): 99.9, ord("c"): 99.8}, "max_tokens": 60}


def flat(**options):
    """It gives none of the three a better logit than the others."""
    backend = ScriptedBackend("", **options)
    step = backend.step
    backend.step = lambda chunks: step(chunks) * 0
    return backend


async def letters(engine, **options):
    return "".join(sorted(set((await collect(engine.chat(HI, seed=1, **EVEN, **options))).text)))


@pytest.mark.parametrize(
    ("name", "own", "other"), [("temperature", 0, 1), ("top_k", 1, 5), ("top_p", 0.1, 1), ("min_p", 0.99, 0)]
)
async def test_the_request_outranks_the_model_and_the_model_outranks_us(name, own, other):
    async with killcord.open_engine(flat()) as engine:
        assert await letters(engine) == "abc"
    async with killcord.open_engine(flat(sampling={name: own})) as engine:
        assert (await letters(engine), await letters(engine, **{name: other})) == ("a", "abc")


@pytest.mark.parametrize(("window", "expected"), [(0, "aaaa"), (1, "abab"), (2, "abca"), (-1, "abca")])
async def test_a_models_penalty_has_its_own_window(window, expected):
    own = {"temperature": 0, "repeat_penalty": 1.5, "repeat_window": window}
    async with killcord.open_engine(flat(sampling=own)) as engine:
        assert (await collect(engine.complete("x", **EVEN))).text[:4] == expected


async def test_a_response_and_the_status_tell_the_values_in_force():
    async with serving(ScriptedBackend("Hi", sampling={"temperature": 0.6, "top_p": 0.8})) as server:
        response = (await server.http.post("/v1/responses", json={"input": "Hi", "top_p": 0.5})).json()
        (model,) = (await server.status())["models"]
    assert (response["temperature"], response["top_p"]) == (0.6, 0.5)
    assert (model["sampling"]["temperature"], model["sampling"]["top_k"]) == (0.6, 40)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"logit_bias": {ord("x"): 100}}, {"output": Regex("[xy]+")}, {"n": 12}],
    ids=str,
)
async def test_a_suppressed_token_is_never_sampled(options):
    backend = ScriptedBackend("x" * 40, suppressed_tokens=[ord("x")])
    async with killcord.open_engine(backend, device_sampling=True) as engine:
        result = await collect(engine.chat(HI, max_tokens=40, ignore_eos=True, **options))
    for tokens in (choice.finished.tokens for choice in result.choices):
        assert len(tokens) == 40 and ord("x") not in tokens


async def test_nor_does_a_grammar_force_one():
    async with killcord.open_engine(ScriptedBackend(suppressed_tokens=[ord("x")])) as engine:
        result = await collect(engine.chat(HI, output=OneOf(["abxc"])))
    assert (result.text, result.choices[0].finished.cause) == ("ab", "grammar_limit")
