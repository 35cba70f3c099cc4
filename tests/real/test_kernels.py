"""Each batch gets one of two kernels, which agree."""

from contextlib import closing

import numpy as np
import pytest

from killcord import Settings
from killcord.backend.llama import kernels, machine
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from killcord.testing.random_weights import write_random_model

TOKENS = np.random.default_rng(0).integers(0, 250, 300, np.int32)


@pytest.fixture(params=["tiny-llama", "tiny-qwen35"])
def load(request, tmp_path, monkeypatch):
    def loaded():
        return closing(LlamaLoader(path).load(Settings(threads=1, kv_tokens=1024), lambda progress: None))

    monkeypatch.setenv("KILLCORD_CACHE", str(tmp_path / "cache"))
    write_random_model(path := tmp_path / "model.gguf", request.param, quant="Q4_0")
    with loaded() as backend:
        if not backend._kernels._families:
            pytest.skip("llama.cpp repacks nothing on this machine")
    return loaded


def logits(backend):
    """Of a prompt, and of a token after it."""
    rows = [backend.step([Chunk(0, 0, TOKENS[:-1], 1, 1)])[0].copy()]
    rows.append(backend.step([Chunk(0, 299, TOKENS[-1:], 1, 1)])[0].copy())
    backend.forget(0)
    return np.array(rows)


def is_plain(backend):
    return {family.is_plain for family in backend._kernels._families.values()}


def test_a_prompt_on_the_plain_kernel_leaves_cells_that_the_repacked_one_goes_on_from(load):
    with load() as backend:
        results = []
        for least in (10**6, 16):
            for family in backend._kernels._families.values():
                family.least_plain = least
            backend.step([Chunk(1, 0, TOKENS, 1, 1)])
            assert is_plain(backend) == {least == 16}
            backend.forget(1)
            results.append(logits(backend))
            assert is_plain(backend) == {False}
    assert np.abs(results[0] - results[1]).max() < 0.1 * results[0].std()


def test_the_choice_follows_the_times_and_is_remembered(load, monkeypatch):
    def seconds(*arguments, seconds=kernels._seconds):
        *_, plain, tokens, _ = arguments
        timed.append(seconds(*arguments))
        return 40 + tokens / 2 if plain else tokens

    timed = []
    monkeypatch.setattr(kernels, "_seconds", seconds)
    for measures in (True, False):
        timed.clear()
        with load() as backend:
            logits(backend)
            assert {family.least_plain for family in backend._kernels._families.values()} == {128}
        assert bool(timed) == measures


def test_the_file_is_left_out_of_memory_where_that_is_short(load, monkeypatch):
    monkeypatch.setattr(machine, "spare_memory", lambda mapped: 1000)
    with load() as backend:
        assert backend._kernels is None
