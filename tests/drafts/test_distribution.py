"""Keeping or dropping guesses unfairly would shift how often tokens come. Five sigmas are allowed."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import killcord
from killcord.backend.llama.loader import LlamaLoader
from killcord.testing import ScriptedBackend
from support.drafts import Eager, WithDraftModel, undrafted_logits
from support.engines import collect

PLAIN = {"temperature": 1, "top_p": 1, "min_p": 0}
# From each letter to each. The likeliest path is "abcabc".
CHAIN = np.array([[0.1, 0.8, 0.1], [0.05, 0.15, 0.8], [0.85, 0.1, 0.05]])


class Chain(ScriptedBackend):
    def step(self, chunks):
        logits = super().step(chunks)
        last = np.concatenate([chunk.tokens[len(chunk.tokens) - chunk.outputs :] for chunk in chunks])
        logits[:] = -100
        logits[:, ord("a") : ord("d")] = np.log(CHAIN[(last - ord("a")) % 3])
        return logits


@pytest.mark.parametrize("letters", ["abc", "ab"], ids=["free", "under a grammar"])
@pytest.mark.parametrize("source", [None, "context", "history", "prediction", "model"])
async def test_each_source_leaves_a_known_chain_as_it_is(source, letters, monkeypatch):
    # Measured costs would leave it to the clock whether there are drafts. A seed would rule out the history.
    monkeypatch.setattr("killcord.drafting.drafter.MeasuredCosts._in_steps", lambda *_: 0.01)
    loader = Chain(memory="recurrent" if source == "context" else "attention", drafts=bool(source))
    if source == "model":
        loader = WithDraftModel(loader, Chain(drafts=True))
    length = 400 if source in (None, "context") else 20
    options = PLAIN | {"max_tokens": length, "namespace": "" if source == "history" else None}
    options |= {"prediction": "bcabcabab" * 2} if source == "prediction" else {}
    options |= {"output": killcord.Regex("[ab]+"), "ignore_eos": True} if letters == "ab" else {}
    pairs = Counter()
    async with killcord.open_engine(loader) as engine:
        while pairs.total() < 2400:
            pairs.update(pairwise("a" + (await collect(engine.complete("a", **options))).text))
        totals = engine.status().totals
    assert getattr(totals, f"{source}_accepted") > 100 if source else not totals.drafted_tokens
    for before, row in zip(letters, CHAIN, strict=False):
        counts = np.array([pairs[before, after] for after in letters])
        chances = row[: len(letters)] / row[: len(letters)].sum()
        expected = counts.sum() * chances
        assert np.all(np.abs(counts - expected) < 5 * np.sqrt(expected * (1 - chances)))


@pytest.mark.parametrize("source", [None, "mtp", "model"])
async def test_a_real_proposer_leaves_the_chances_of_an_undrafted_run(source, tiny_model):
    path, prompt, surplus, variance = tiny_model("tiny-qwen35-mtp"), [72, 105], 0, 0
    loader = Eager(LlamaLoader(path)) if source else path
    settings = {"drafts": bool(source), "draft": path if source == "model" else None}
    async with killcord.open_engine(loader, threads=1, kv_tokens=2048, **settings) as engine:
        for seed in range(3):
            options = PLAIN | {
                "top_k": 2,
                "temperature": 8,
                "max_tokens": 300,
                "seed": seed,
                "ignore_eos": True,
            }
            reply = (await collect(engine.complete(prompt, **options))).choices[0].finished.tokens
            logits = undrafted_logits(path, prompt, reply)
            logits[:, 257] = -np.inf  # the end of a turn
            second, first = np.sort(logits)[:, -2:].T
            chances = 1 / (1 + np.exp((second - first) / 8))
            surplus += np.sum(logits.argmax(1) == reply) - chances.sum()
            variance += np.sum(chances * (1 - chances))
        totals = engine.status().totals
    assert getattr(totals, f"{source}_accepted") > 150 if source else not totals.drafted_tokens
    assert abs(surplus) < 5 * variance**0.5
    assert variance > 100
