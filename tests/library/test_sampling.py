"""The sampler against llama.cpp's own chain, and the fast top-k against a sort."""

import ctypes
from collections import Counter

import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord import CompletionRequest, Sampling
from killcord.backend.protocol import SHORTLIST
from killcord.decoding.sampler import Sampler, largest

CONTEXT = np.array([0, 1, 1], np.int32)


def sampler(choice=0, **options):
    request = CompletionRequest("x", **options)
    return Sampler(request, Sampling().of(request), choice, banned={2} if request.ignore_eos else ())


def greedy(logits, count, **options):
    chooser = sampler(temperature=0, **options)
    return [chooser.sample(np.array(logits, np.float32), CONTEXT).token for _ in range(count)]


@given(st.integers(1, 60_000), st.integers(1, 400), st.sampled_from([3, 10**6]), st.integers(0, 99))
def test_largest_is_exact_also_among_ties(size, k, levels, seed):
    logits = np.random.default_rng(seed).integers(0, levels, size).astype(np.float32)
    found = largest(logits, k)
    assert len(set(found)) == len(found)
    assert logits[found].tolist() == np.sort(logits)[::-1][:k].tolist()


@pytest.mark.parametrize("size", [100, 50_000])
@pytest.mark.parametrize("options", [{}, {"top_k": 0}, {"top_k": 500}, {"temperature": 0}], ids=str)
def test_one_nan_among_the_logits_is_an_error(size, options):
    logits = np.random.default_rng(0).normal(size=size).astype(np.float32)
    logits[size // 3] = np.nan
    with pytest.raises(ArithmeticError, match="nan"):
        sampler(**options).sample(logits, CONTEXT)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.sampled_from([0, 1, 5]),
            "top_k": st.sampled_from([0, 1, 5, SHORTLIST - 1, SHORTLIST, SHORTLIST + 1]),
            "top_p": st.just(1),
            "min_p": st.just(0),
            "ignore_eos": st.just(True),
            "logit_bias": st.dictionaries(st.integers(0, 300), st.sampled_from([-100, -0.5, 9]), max_size=3),
        },
    ),
    st.sampled_from([{}, {}, {}, {"repeat_penalty": 0.1}, {"presence_penalty": -2}, {"logprobs": 1}]),
)
def test_a_shortlist_that_suffices_gives_the_same_draws_as_the_whole_row(options, extra):
    whole, short = (sampler(seed=1, **options, **extra) for _ in range(2))
    if short.shortlist_suffices:
        chance = np.random.default_rng(0)
        for _ in range(50):
            logits = (chance.permutation(2000) / 2000).astype(np.float32)
            logits[2] = 1.5  # the end token
            tokens = chance.permutation(logits.argsort()[-SHORTLIST:]).astype(np.int32)
            assert short.sample_shortlist(logits[tokens], tokens) == whole.sample(logits, CONTEXT)


def test_a_shortlist_suffices_for_usual_requests():
    usual = [{}, {"ignore_eos": True}, {"top_k": 64}, {"top_k": 0, "temperature": 0}]
    assert all(sampler(**options).shortlist_suffices for options in usual)


def native_distribution(logits, temperature, top_k, top_p, min_p):
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for link in (
        llama_cpp.llama_sampler_init_top_k(top_k),
        llama_cpp.llama_sampler_init_top_p(top_p, 1),
        llama_cpp.llama_sampler_init_min_p(min_p, 1),
        llama_cpp.llama_sampler_init_temp(temperature),
        llama_cpp.llama_sampler_init_dist(0),
    ):
        llama_cpp.llama_sampler_chain_add(chain, link)
    data = (llama_cpp.llama_token_data * len(logits))(*((i, logit, 0) for i, logit in enumerate(logits)))
    candidates = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(candidates))
    distribution = {candidates.data[i].id: candidates.data[i].p for i in range(candidates.size)}
    llama_cpp.llama_sampler_free(chain)
    return distribution


@pytest.mark.parametrize(
    "settings",
    [
        (0.8, 40, 0.95, 0.05),
        (1, 0, 1, 0),
        (1.5, 0, 0.7, 0),
        (1, 0, 1, 0.1),
        (2, 5, 1, 0),
        (1, 40, 0, 0),
        (1, 0, 1, 1),
    ],
    ids=str,
)
def test_the_distribution_is_that_of_llama_cpps_chain(settings):
    logits = np.random.default_rng(1).normal(0, 3, 5000).astype(np.float32)
    expected = native_distribution(logits, *settings)
    chooser = sampler(**dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=True)), seed=1)
    draws = 4000
    counts = Counter(chooser.sample(logits.copy(), CONTEXT).token for _ in range(draws))
    assert set(counts) <= set(expected)
    for token, p in expected.items():
        assert abs(counts[token] - draws * p) <= 4 * (draws * p) ** 0.5 + 3


def test_a_seed_repeats_and_choices_differ():
    def draws(**options):
        chooser = sampler(top_k=0, **options)
        return [chooser.sample(np.zeros(1000, np.float32), CONTEXT).token for _ in range(20)]

    assert draws(seed=7) == draws(seed=7)
    assert (
        len(
            {
                tuple(draws(**options))
                for options in ({"seed": 7}, {"seed": -7}, {"seed": 7, "choice": 1}, {}, {})
            }
        )
        == 5
    )


def test_penalties_and_biases():
    assert greedy([0, 0, 0, 3.0, 2.2], 5, frequency_penalty=0.5) == [3, 3, 4, 3, 4]
    assert greedy([0, 0, 0, 3.0, 2.2], 4, presence_penalty=1) == [3, 4, 3, 3]
    assert greedy([3.0, 0, 0, 2.0], 1, repeat_penalty=2) == [3]
    assert greedy([-1.0, -9, -9, -1.5], 1, repeat_penalty=2) == [3]
    assert greedy([5.0, 0, 0, 0], 1, logit_bias={3: 6}) == [3]
    assert greedy([0, 1.0, 9.0, 0], 1, ignore_eos=True, logit_bias={2: 100}) == [1]


def test_logprobs_are_the_models_own():
    logits = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))
    sample = sampler(temperature=0, logit_bias={3: 100}, logprobs=2).sample(logits, CONTEXT)
    assert (sample.token, np.exp(sample.logprob)) == (3, pytest.approx(0.05))
    assert [(token, round(np.exp(p), 4)) for token, p in sample.alternatives] == [(0, 0.5), (1, 0.3)]
