"""Plans for GPUs, carried out on stand-ins for them."""

from contextlib import closing

import numpy as np
import pytest

import killcord
from killcord import Settings
from killcord.backend.llama.devices import usable_devices
from killcord.backend.llama.footprints import footprints
from killcord.backend.llama.loader import LlamaLoader
from killcord.backend.protocol import Chunk
from support.drafts import Eager, undrafted_logits
from support.engines import collect
from support.reuse import TOLERANCE

MIB = 2**20
PROMPT = np.random.default_rng(0).integers(256, size=100).astype(np.int32)


def checked_plan(path, **settings):
    """The model gives the CPU's logits, and each device holds what the plan says."""
    settings = Settings(threads=1, **settings)
    with closing(LlamaLoader(path).load(settings, lambda progress: None)) as backend:
        rows = [backend.step([Chunk(0, 0, PROMPT[:-1], 1, 0)])[0].copy()]
        rows.append(backend.step([Chunk(0, len(PROMPT) - 1, PROMPT[-1:], 1, 0)])[0].copy())
        plan, real = backend.info.plan, footprints(backend._context, usable_devices(settings))
    np.testing.assert_allclose(rows, undrafted_logits(path, PROMPT[:-1], [PROMPT[-1], 0]), atol=TOLERANCE)
    assert [share.total for share in plan.shares] == pytest.approx(list(map(sum, real)), rel=0.05, abs=MIB)
    assert all(sum(one) <= (settings.gpu_bytes or np.inf) for one in real[:-1])
    return plan


def test_a_moe_model_of_twice_the_cap_keeps_its_attention_on_the_device(tiny_model, stand_in):
    path = tiny_model("moe-52m")
    plan = checked_plan(path, rpc=stand_in, gpu_bytes=path.stat().st_size // 2)
    device, ram = plan.shares
    assert (device.layers, ram.layers, ram.context, plan.ctx) == (9, 0, 0, 8192)
    assert 0 < plan.host_expert_layers < 8
    assert "experts" in plan.given_up[0]


def test_two_devices_are_filled_before_the_ram(tiny_model, two_stand_ins):
    path = tiny_model("moe-52m")
    plan = checked_plan(path, rpc=",".join(two_stand_ins), gpu_bytes=path.stat().st_size // 2)
    assert all(share.layers and share.total > 0.6 * share.room for share in plan.shares[:2])
    assert plan.shares[2].layers == 0


def test_layers_go_to_the_ram_where_there_are_no_experts(tiny_model, stand_in):
    whole = checked_plan(path := tiny_model("tiny-llama"), rpc=stand_in, kv_tokens=8192, batch=128)
    plan = checked_plan(
        path, rpc=stand_in, kv_tokens=8192, batch=128, gpu_bytes=whole.shares[0].total - 5 * MIB
    )
    assert 0 < plan.shares[0].layers < whole.shares[0].layers == 5
    assert checked_plan(path, rpc=stand_in, gpu_bytes=1).shares[0].total == 0


@pytest.mark.parametrize(
    ("settings", "layers", "is_mostly_in_ram"),
    [
        ({"tensor_split": "2,1"}, [6, 3, 0], False),
        ({"split_mode": "none", "tensor_split": "0,1"}, [9, 0], False),
        ({"device": "RPC1", "gpu_layers": 2}, [2, 7], True),
        ({"device": "none"}, [9], True),
        ({"device": "RPC0", "cpu_moe_layers": 6}, [9, 0], True),
        ({"device": "RPC0", "override_tensor": ["exps=CPU"]}, [9, 0], True),
    ],
    ids=str,
)
def test_overrides(settings, layers, is_mostly_in_ram, tiny_model, two_stand_ins):
    plan = checked_plan(tiny_model("moe-52m"), rpc=",".join(two_stand_ins), kv_tokens=512, **settings)
    assert [share.layers for share in plan.shares] == layers
    assert (plan.shares[-1].weights > 100 * MIB) == is_mostly_in_ram


async def test_layers_that_are_forced_beyond_the_cap_are_refused(tiny_model, stand_in):
    with pytest.raises(killcord.ModelError, match=r"MiB of RPC0 .*, which has 1 MiB"):
        await killcord.plan_model(
            tiny_model("tiny-llama"), Settings(rpc=stand_in, gpu_layers=99, gpu_bytes=MIB)
        )


@pytest.mark.parametrize("draft", [None, "tiny-qwen35-mtp"])
async def test_a_proposer_runs_on_the_device_too(draft, tiny_model, stand_in):
    async def run(loader, **settings):
        async with killcord.open_engine(loader, kv_tokens=1024, threads=1, **settings) as engine:
            result = await collect(
                engine.complete("Hi", max_tokens=60, temperature=0, seed=1, ignore_eos=True)
            )
            return result.choices[0].finished.tokens, engine.info, engine.status().totals

    path = tiny_model("tiny-qwen35-mtp")
    tokens, info, totals = await run(Eager(LlamaLoader(path)), rpc=stand_in, draft=draft and path)
    assert tokens == (await run(path, drafts=False))[0]
    assert (totals.model_accepted if draft else totals.mtp_accepted) > 10
    assert info.plan.shares[-1].context == 0
    assert "on the GPU," in info.description
