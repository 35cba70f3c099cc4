"""Plans for llama.cpp on the CPU, and the settings that change them."""

import logging
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import llama_cpp
import numpy as np
import psutil
import pytest

import killcord
from killcord import Settings
from killcord.backend.llama import devices, machine
from killcord.backend.llama.footprints import footprints
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from killcord.scheduling.scheduler import Scheduler
from killcord.testing import ScriptedBackend
from killcord.testing.random_weights import write_random_model
from support.drafts import undrafted_logits
from support.engines import collect
from support.reuse import TOLERANCE, prose
from support.serving import serving

MIB = 2**20
PROMPT = np.random.default_rng(0).integers(256, size=300).astype(np.int32)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a pool is filled at the start")


def loaded(path, **settings):
    return closing(LlamaLoader(path).load(Settings(threads=1, **settings), lambda progress: None))


def logits(path, **settings):
    with loaded(path, kv_tokens=512, **settings) as backend:
        return backend.step([Chunk(0, 0, PROMPT, 1, 0)])[0].copy()


@pytest.mark.parametrize("shape", ["tiny-llama", "tiny-gemma3", "tiny-qwen35", "tiny-mamba", "moe-52m"])
def test_the_plan_is_what_llama_cpp_then_allocates(shape, tiny_model):
    with loaded(tiny_model(shape)) as backend:
        (planned,), (real,) = backend.info.plan.shares, footprints(backend._context, [])
    assert planned.context == real.context
    assert planned.total == pytest.approx(sum(real), rel=0.02)


async def test_a_model_gets_its_full_length_and_serves_a_prompt_beyond_32768(tiny_model):
    async with killcord.open_engine(tiny_model("long-hybrid")) as engine:
        assert engine.info.ctx == engine.info.kv_tokens == 262_144
        assert (await collect(engine.complete(prose(1, 33_000), max_tokens=1))).usage.prompt_tokens == 33_000


@on_linux
def test_an_unused_pool_takes_no_memory_but_counts_for_the_next_model(tiny_model):
    path, process = tiny_model("tiny-llama"), psutil.Process()
    before, room = process.memory_info().rss, devices.ram().room
    with loaded(path, kv_tokens=2**20) as backend:
        assert backend.info.plan.shares[0].context == 2048 * MIB
        assert process.memory_info().rss - before < 300 * MIB
        assert devices.ram().room < room - 1500 * MIB
        for _ in range(2):  # Cells that were handed back are zeros again.
            row = backend.step([Chunk(0, 0, PROMPT, 1, 0)])[0]
            np.testing.assert_allclose(row, undrafted_logits(path, PROMPT, [0])[0], atol=TOLERANCE)
            backend.clear()


async def test_little_memory_shrinks_the_pool_and_the_plan_says_so(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "spare_memory", lambda mapped: 200 * MIB)
    plan = await killcord.plan_model(tiny_model("long-hybrid"), Settings())
    assert 32_768 <= plan.ctx < 262_144
    assert plan.shares[0].total <= plan.shares[0].room < 200 * MIB
    assert f"Given up: a pool of {plan.ctx} tokens in place of 262144 (--ctx" in plan.lines()[-1]


async def test_a_head_and_a_draft_model_are_counted(tiny_model):
    async def share(path, **settings):
        return (await killcord.plan_model(path, Settings(**settings))).shares[0]

    plain = await share(path := tiny_model("tiny-llama"))
    drafted = await share(path, draft=path)
    assert drafted.weights == 2 * plain.weights
    assert drafted.context > 2 * plain.context
    with_head, without = await share(path := tiny_model("tiny-qwen35-mtp")), await share(path, drafts=False)
    assert without.weights < with_head.weights < 1.5 * without.weights
    assert with_head.context > 1.4 * without.context


def test_a_dry_run_prints_the_plan_with_the_true_size_and_ends(smollm):
    command = [sys.executable, "-m", "killcord_server", "serve", "--dry-run", "-m", smollm, "-c", "4096"]
    name, ram, sizes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert name.endswith("llama 135M BF16")
    assert ram.startswith("RAM: 31 layers; weights 257 MiB")
    assert sizes.startswith("16 slots, up to 4096 tokens a request")


async def test_keys_and_values_have_types_of_their_own(tiny_model):
    plans = [
        await killcord.plan_model(tiny_model("tiny-llama"), Settings(kv_tokens=4096, **types))
        for types in ({}, {"k_type": "f32"}, {"kv_type": "f32", "v_type": "f16"})
    ]
    assert [plan.shares[0].context // MIB for plan in plans] == [8, 12, 12]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_scaling": "yarn", "rope_scale": 4},
        {"rope_scaling": "linear", "rope_scale": 4},
        {"rope_scaling": "yarn", "rope_scale": 8, "yarn_orig_ctx": 4096},
    ],
    ids=str,
)
def test_rope_scaling_lengthens_the_context_and_keeps_its_cells_apart(rope, tiny_model):
    path = tiny_model("tiny-llama")
    assert np.abs(logits(path, **rope) - logits(path)).max() > 10 * TOLERANCE
    with loaded(path, **rope) as stretched, loaded(path) as plain:
        assert (stretched.info.trained_ctx, plain.info.trained_ctx) == (32_768, 8192)
        assert stretched.identity() != plain.identity()


@pytest.mark.parametrize("settings", [{"load_mode": "none"}, {"load_mode": "mmap"}, {"batch": 2048}], ids=str)
def test_other_settings_change_no_logit(settings, tiny_model):
    np.testing.assert_allclose(
        logits(tiny_model("tiny-llama"), **settings), logits(tiny_model("tiny-llama")), atol=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": "CUDA7"}, "there is no device 'CUDA7'"),
        ({"override_tensor": ["ffn=CUDA7"]}, "there is no device 'CUDA7'"),
        ({"override_tensor": ["ffn"]}, "must be REGEX=DEVICE"),
        ({"override_tensor": ["(ffn=CPU"]}, "override_tensor"),
        ({"tensor_split": "0,0"}, "some device a share"),
        ({"tensor_split": "half"}, "tensor_split"),
        ({"batch": 128, "slots": 100}, "twice the slots"),
        ({"kv_tokens": 2**21, "kv_type": "f32"}, "of RAM"),
    ],
    ids=str,
)
async def test_bad_settings_are_refused_by_name(settings, words, tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 2**32)
    with pytest.raises(killcord.KillcordError, match=words):
        async with killcord.open_engine(tiny_model("tiny-llama"), **settings):
            pass


async def test_after_a_device_fails_the_model_is_set_up_again(tiny_model, monkeypatch):
    process, broken = llama_cpp.llama_process, []
    monkeypatch.setattr(llama_cpp, "llama_process", lambda *given: -3 if broken else process(*given))
    async with serving(LlamaLoader(tiny_model("tiny-llama"))) as server:
        broken.append(True)
        response = await server.chat(max_tokens=1)
        assert (response.status_code, "the device failed" in response.text) == (503, True)
        broken.clear()
        assert (await server.chat(max_tokens=1)).status_code == 200


@pytest.mark.parametrize(
    ("state_bytes", "given", "step"), [(MIB, None, 256), (416 * MIB, None, 1664), (416 * MIB, 99, 99)]
)
def test_large_checkpoints_stand_further_apart(state_bytes, given, step):
    model = ScriptedBackend(memory="window").load(settings := Settings(checkpoint_step=given), None).info
    assert Scheduler(replace(model, state_bytes=state_bytes), settings).cache.checkpoints._step == step


def test_weights_beyond_the_ram_are_not_repacked_into_it(tmp_path, monkeypatch, caplog):
    write_random_model(path := tmp_path / "model.gguf", "moe-52m", quant="Q4_0")
    monkeypatch.setattr(machine, "spare_memory", lambda mapped: 10 * MIB)
    caplog.set_level(logging.DEBUG, "killcord.llama")
    with loaded(path) as backend:
        assert "too little memory" in backend.info.plan.given_up[-1]
    assert "CPU_Mapped model buffer" in caplog.text
    assert "REPACK" not in caplog.text.rpartition("llama_model_loader: loaded meta data")[2]


async def test_a_model_with_a_table_of_positions_is_not_stretched():
    plan = await killcord.plan_model("sentence-transformers/all-MiniLM-L6-v2", Settings(rope_scale=4))
    assert plan.ctx == 256


@pytest.mark.parametrize("split", ["0,1", ",".join("1" * 17)])
async def test_a_split_is_ignored_where_there_is_nothing_to_split(split, tiny_model):
    settings = Settings(tensor_split=split, device="none")
    assert len((await killcord.plan_model(tiny_model("tiny-llama"), settings)).shares) == 1
