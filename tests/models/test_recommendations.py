"""A model's own sampling values and suppressed tokens, from a GGUF and from a checkpoint."""

import math
from contextlib import closing

import pytest

from killcord import CompletionRequest, ModelError, Settings
from killcord.backend.llama.loader import LlamaLoader
from models.checkpoints import write_checkpoint, write_json
from models.ggufs import rewrite

SUPPRESSED = "tokenizer.ggml.suppress_tokens"


def info_of(model):
    with closing(LlamaLoader(model).load(Settings(slots=1, kv_tokens=256), lambda _: None)) as backend:
        options = {name: value for name, value in backend.info.sampling.items() if name != "repeat_window"}
        CompletionRequest("Any request could have them.", **options)
        return backend.info


@pytest.fixture
def gguf(tiny_model, folder):
    def loaded(suppressed=None, **sampling):
        extra = {f"general.sampling.{key}": value for key, value in sampling.items()}
        extra |= {SUPPRESSED: suppressed} if suppressed else {}
        return info_of(*rewrite(tiny_model("tiny-llama"), folder / "m.gguf", extra))

    return loaded


@pytest.fixture
def imported(folder):
    def loaded(**generation):
        write_checkpoint(folder)
        write_json(folder / "generation_config.json", generation)
        return info_of(folder)

    return loaded


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        ),
        ({"penalty_repeat": 1.05, "penalty_last_n": -1}, {"repeat_penalty": 1.05, "repeat_window": -1}),
        (
            {"temp": -1.0, "top_k": -1, "top_p": 2.0, "min_p": -1.0, "penalty_last_n": 0},
            {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_window": 0},
        ),
        ({"temp": 1, "top_k": 20.0, "top_p": "0.5"}, {"temperature": 1, "top_k": 20, "top_p": 0.5}),
        (
            {"sequence": "penalties;Top-K;temperature", "top_k": 5, "top_p": 0.5},
            {"top_k": 5, "top_p": 1, "min_p": 0},
        ),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "xtc_threshold": 0.1}, {}),
    ],
)
def test_a_ggufs_values_become_options(gguf, caplog, stated, expected):
    info = gguf(**stated)
    assert (info.sampling, info.suppressed_tokens, caplog.messages) == (expected, (), [])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temp", math.nan),
        ("temp", 1000.0),
        ("temp", "warm"),
        ("top_k", 0.5),
        ("top_k", math.inf),
        ("top_p", -0.5),
        ("top_p", True),
        ("penalty_repeat", 0.0),
        ("penalty_last_n", -2),
    ],
)
def test_a_senseless_value_is_left_out_with_one_warning(gguf, caplog, key, value):
    assert gguf(min_p=0.25, **{key: value}).sampling == {"min_p": 0.25}
    [warning] = caplog.messages
    assert f"general.sampling.{key}" in warning


def test_samplers_that_we_lack_get_one_warning(gguf, caplog):
    assert gguf(mirostat=2, xtc_probability=0.5).sampling == {}
    assert caplog.messages == ["m recommends Mirostat and XTC sampling, which Killcord lacks."]


def test_suppressed_tokens_are_those_in_the_vocabulary(gguf):
    assert gguf(suppressed=[200, 0, 200, -1, 258]).suppressed_tokens == (0, 200)


def test_a_model_that_suppresses_every_token_is_refused(gguf):
    with pytest.raises(ModelError, match="suppresses every token"):
        gguf(suppressed=list(range(258)))


def test_an_import_carries_the_generation_config_over(imported, caplog):
    sampling = {"temperature": 0.6, "top_k": 0, "top_p": 1, "min_p": 0.1}
    info = imported(do_sample=True, repetition_penalty=1.1, suppress_tokens=[7, 9], **sampling)
    assert info.sampling == sampling | {"repeat_penalty": 1.1}
    assert (info.suppressed_tokens, caplog.messages) == ((7, 9), [])


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"do_sample": False, "temperature": 0.6, "top_k": 5}, {"temperature": 0, "top_k": 5}),
        ({"temperature": 0.6}, {"temperature": 0.6}),
        ({"do_sample": None, "top_k": None, "suppress_tokens": []}, {}),
    ],
)
def test_an_import_is_greedy_only_if_it_says_so(imported, caplog, generation, expected):
    assert (imported(**generation).sampling, caplog.messages) == (expected, [])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", "0.6"),
        ("temperature", math.nan),
        ("temperature", 1e300),
        ("top_k", 2**40),
        ("top_p", -1),
        ("do_sample", "no"),
        ("suppress_tokens", [1, "two"]),
    ],
)
def test_a_malformed_value_does_not_stop_an_import(imported, caplog, key, value):
    info = imported(min_p=0.25, **{key: value})
    assert (info.sampling, info.suppressed_tokens) == ({"min_p": 0.25}, ())
    [warning] = caplog.messages
    assert key in warning
