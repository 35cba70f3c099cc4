"""Drafts on llama.cpp, with each kind of memory and each kind of proposer."""

import logging
import shutil
from contextlib import closing

import numpy as np
import pytest
import trio

import killcord
from killcord.backend.llama import model as llama_model
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk, Inquiry
from killcord.testing.random_weights import write_random_model
from real.numpy_head import head_guesses, weights_of
from support.drafts import Eager, undrafted_logits
from support.engines import collect
from support.placed import PLACED, Placed
from support.reuse import TOLERANCE

SMALL = {"threads": 1, "kv_tokens": 2048}
# Two letters, one of them likelier, keep a random model repeating itself most of the time.
REPEATING = {
    "logit_bias": {ord("a"): 100, ord("b"): 94},
    "min_p": 0,
    "top_p": 1,
    "top_k": 2,
    "temperature": 4,
}
NEARLY_GREEDY = {"top_k": 2, "temperature": 0.2, "ignore_eos": True}
PROMPT = np.random.default_rng(0).integers(97, 123, size=70).tolist()


async def check_against_undrafted(engine, path, options):
    """Alone, then beside two others, and then from the cache."""

    async def check(prompt, seed, max_tokens=100):
        result = await collect(
            engine.complete(prompt, max_tokens=max_tokens, seed=seed, logprobs=0, **options)
        )
        replies.append((prompt, result))

    replies = []
    await check(PROMPT, 0)
    async with trio.open_nursery() as nursery:
        for seed in (1, 2, 3):
            nursery.start_soon(check, PROMPT[: 20 * seed], seed, 40 * seed)
    await check([*PROMPT, *replies[0][1].choices[0].finished.tokens, 97], 4)
    assert replies[-1][1].usage.cached_tokens > 60
    for prompt, result in replies:
        (choice,) = result.choices
        logits = undrafted_logits(path, prompt, choice.finished.tokens)
        logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        expected = logprobs[np.arange(len(logits)), choice.finished.tokens]
        np.testing.assert_allclose([one.logprob for one in choice.logprobs], expected, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "way_back"),
    [
        ("tiny-llama", "cut"),
        ("tiny-gemma3", "cut"),
        ("tiny-qwen35", "rewind"),
        ("tiny-mamba", "rewind"),
        ("unforkable", "rewind"),
    ],
)
async def test_logits_after_wrong_guesses_are_those_of_an_undrafted_run(
    shape, way_back, tiny_model, monkeypatch
):
    if shape == "unforkable":
        monkeypatch.setattr(llama_model, "_UNFORKABLE", ("qwen35",))
    loader = Eager(LlamaLoader(path := tiny_model(shape.replace("unforkable", "tiny-qwen35"))))
    async with killcord.open_engine(loader, **SMALL) as engine:
        await check_against_undrafted(engine, path, REPEATING)
        assert engine.status().totals.accepted_tokens > 50
    assert loader.calls[way_back] > 10


@pytest.mark.parametrize(
    ("shape", "draft"),
    [
        ("tiny-qwen35-mtp", None),
        ("tiny-gemma4", None),
        *((shape, shape) for shape in ("tiny-llama", "tiny-gemma3", "tiny-qwen35", "tiny-mamba")),
        ("tiny-llama", "tiny-qwen35"),
        ("tiny-qwen35", "tiny-gemma3"),
    ],
)
async def test_so_they_are_with_a_proposer(shape, draft, tiny_model, caplog):
    caplog.set_level(logging.INFO, "killcord.worker")
    loader = Eager(LlamaLoader(path := tiny_model(shape)))
    async with killcord.open_engine(loader, draft=draft and tiny_model(draft), **SMALL) as engine:
        await check_against_undrafted(engine, path, NEARLY_GREEDY)
        totals = engine.status().totals
    assert (totals.model_drafted if draft else totals.mtp_drafted) > 10
    assert totals.drafted_tokens > totals.accepted_tokens
    assert not [record for record in caplog.records if record.name == "killcord.worker"]


@pytest.mark.parametrize("name", PLACED)
async def test_and_on_gpus(name, request):
    loader = Eager(placed := Placed(name, request))
    async with killcord.open_engine(loader, **SMALL) as engine:
        await check_against_undrafted(engine, placed.path, REPEATING)
    assert loader.calls["cut"] + loader.calls["rewind"] > 10


async def test_and_where_short_drafts_take_the_rollback_of_llama_cpp(tiny_model, monkeypatch):
    monkeypatch.setattr("killcord.drafting.drafter.LONGEST_PROPOSAL", 3)
    loader = Eager(LlamaLoader(path := tiny_model("tiny-qwen35-mtp")))
    async with killcord.open_engine(loader, **SMALL) as engine:
        await check_against_undrafted(engine, path, NEARLY_GREEDY)
    assert min(loader.calls["cut"], loader.calls["rewind"]) > 10


def test_a_mark_right_after_a_rollback_holds_the_earlier_state(tiny_model):
    path, tokens = tiny_model("tiny-qwen35-mtp"), np.array(PROMPT, np.int32)
    with closing(LlamaLoader(path).load(killcord.Settings(**SMALL), lambda progress: None)) as backend:
        mark = backend.info.drafts.mark_ids[0]
        backend.step([Chunk(0, 0, tokens[:40], 1, 40)])
        backend.step([Chunk(0, 40, tokens[[40, 0, 0, 0]], 4, 40)])
        backend.cut(0, 41)
        backend.step([Chunk(0, 41, tokens[:9], 9, 40, mark)])
        backend.rewind(0, 41, mark)
        backend.forget(mark)
        logits = backend.step([Chunk(0, 41, tokens[41:42], 1, 40)])[0].copy()
    np.testing.assert_allclose(logits, undrafted_logits(path, PROMPT[:42], [0])[0], atol=TOLERANCE)


@pytest.mark.parametrize("head_apart", [False, True])
def test_the_heads_guesses_are_those_of_a_reference_also_after_a_fork(head_apart, tiny_model, tmp_path):
    whole, weights = tiny_model("tiny-qwen35-mtp"), weights_of(tiny_model("tiny-qwen35-mtp"))
    write_random_model(path := tmp_path / "model.gguf", "tiny-qwen35-mtp", head_apart=head_apart)
    tokens, guesses, its_id = np.array(PROMPT * 3, np.int32), {}, 0
    with closing(LlamaLoader(path).load(killcord.Settings(**SMALL), lambda progress: None)) as backend:
        backend.step([Chunk(0, 0, tokens[:30], 0, 30)])
        for at in range(30, len(tokens) - 1):
            if at % 50 == 0:
                backend.fork(its_id, its_id + 1, at, backend.save(its_id))
                backend.forget(its_id)
                its_id += 1
            if not 60 < at < 140:  # so that tokens wait, and are taken in unasked
                first, again = (
                    backend.propose([Inquiry(its_id, at, tokens[: at + 1], 3, 0)], lambda: False)
                    for _ in "12"
                )
                assert first == again
                guesses[at] = first[0].tokens[0]
            backend.step([Chunk(its_id, at, tokens[at : at + 1], 1, 30)])
    states = np.linalg.lstsq(weights["output.weight"], undrafted_logits(whole, tokens[:1], tokens[1:]).T)[0].T
    expected = head_guesses(weights, tokens, np.vstack([np.zeros_like(states[0]), states]))
    assert np.mean([guess == expected[at] for at, guess in guesses.items()]) > 0.97  # but for near ties


@pytest.mark.parametrize("shape", ["tiny-qwen35-mtp", "tiny-llama"])
async def test_a_seeded_request_gets_the_very_same_logprobs_again(shape, tiny_model):
    async def logprobs():
        options = NEARLY_GREEDY if "mtp" in shape else REPEATING
        result = await collect(engine.complete(PROMPT, max_tokens=150, seed=5, logprobs=0, **options))
        return result.choices[0].logprobs

    async with killcord.open_engine(Eager(LlamaLoader(tiny_model(shape))), **SMALL) as engine:
        assert await logprobs() == await logprobs() == await logprobs()
        assert engine.status().totals.accepted_tokens > 50


async def test_a_draft_model_with_another_vocabulary_is_refused_at_the_start(tiny_model, smollm):
    with pytest.raises(
        killcord.ModelError, match=r"vocabularies differ: one has 49152 tokens and the other 258"
    ):
        async with killcord.open_engine(smollm, draft=tiny_model("tiny-llama"), **SMALL):
            pass


async def test_so_is_one_of_the_same_size_with_other_tokens(tiny_model, tmp_path):
    data = tiny_model("tiny-llama").read_bytes()
    spelled = [(1).to_bytes(8, "little") + letter for letter in (b"a", b"b")]
    (other := tmp_path / "other.gguf").write_bytes(
        data.replace(b"".join(spelled), b"".join(spelled[::-1]), 1)
    )
    with pytest.raises(killcord.ModelError, match="token 97 is 'a' in one and 'b' in the other"):
        async with killcord.open_engine(tiny_model("tiny-llama"), draft=other, **SMALL):
            pass


async def test_a_head_is_used_unless_drafts_are_off_and_may_be_named(tmp_path):
    async def description(**settings):
        async with killcord.open_engine(path, **SMALL, **settings) as engine:
            return engine.info.description

    write_random_model(path := tmp_path / "model.gguf", "tiny-qwen35-mtp", head_apart=True)
    assert "MTP head" in await description()
    assert "MTP head" not in await description(drafts=False)
    elsewhere = (tmp_path / "mtp-model.gguf").rename(tmp_path / "head.gguf")
    assert "MTP head" not in await description()
    assert "MTP head" in await description(draft=elsewhere)
    with pytest.raises(killcord.ModelError, match="neither generates"):
        async with killcord.open_engine(elsewhere, **SMALL):
            pass


@pytest.mark.parametrize("fault", ["another model's", "cut short"])
async def test_a_bad_head_beside_a_model_is_left_out_with_a_warning(fault, tiny_model, tmp_path, caplog):
    write_random_model(path := tmp_path / "model.gguf", "tiny-qwen35-mtp", head_apart=True)
    if fault == "cut short":
        (head := tmp_path / "mtp-model.gguf").write_bytes(head.read_bytes()[:20_000])
    else:
        shutil.copy(tiny_model("tiny-llama"), path)
    async with killcord.open_engine(path, **SMALL) as engine:
        assert (
            await collect(engine.complete("a", max_tokens=5, ignore_eos=True))
        ).usage.completion_tokens == 5
    assert "The MTP head is not used" in caplog.text


def test_a_draft_model_needs_drafts():
    with pytest.raises(killcord.InvalidSettings, match="drafts are turned off"):
        killcord.Settings(draft="small.gguf", drafts=False)
