"""What is chosen for real models on real cards. Their sizes are worked out from their shapes."""

from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord import ModelError, Settings
from killcord.backend.fitting import Fitter, Footprint, Memory, ModelFacts

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Model:
    layers: int
    length: int
    dense: int  # of each layer, as is the next
    experts: int
    output: int
    cell: int  # of all layers, as is the next
    state: int = 0
    has_window: bool = False

    def measure(self, placement, devices):
        places = [at for at, count in enumerate(placement.layers) for _ in range(count)]
        places = [-1] * (self.layers + 1 - len(places)) + places
        context = placement.pool * self.cell + placement.ids * self.state * (1 + placement.rollback)
        sizes = [[0, 0, 0] for _ in range(devices + 1)]
        for layer, place in enumerate(places[:-1]):
            sizes[place][0] += self.dense
            sizes[-1 if layer < placement.host_experts else place][0] += self.experts
            sizes[place][1] += context // self.layers
        sizes[places[-1]][0] += self.output
        for place in {*places, -1}:
            sizes[place][2] += placement.batch * (200 * KIB + 2 * placement.pool)
        return [Footprint(*size) for size in sizes]

    def fit(self, cards=(), ram=32, *, has_proposer=False, is_in_ram=False, **settings):
        """The sizes are in GiB, and a card keeps one as its margin."""
        facts = ModelFacts(
            "the model",
            self.length,
            [self.dense] * self.layers + [self.output],
            [self.experts] * self.layers + [0],
            has_window=self.has_window,
            has_state=bool(self.state) and not self.has_window,
            has_proposer=has_proposer,
        )
        devices = [Memory("the card", int((size - 1) * GIB), int(size * GIB), is_in_ram) for size in cards]
        host = Memory("RAM", int((ram - 2) * GIB), int(ram * GIB))
        return Fitter(
            facts, Settings(**settings), devices, host, lambda it: self.measure(it, len(cards))
        ).fit()


# As Q4_K_M.
LLAMA_8B = Model(32, 131_072, 125 * MIB, 0, 411 * MIB, 128 * KIB)
LLAMA_70B = Model(80, 131_072, 490 * MIB, 0, 822 * MIB, 320 * KIB)
QWEN_30B_A3B = Model(48, 262_144, 12 * MIB, 349 * MIB, 243 * MIB, 96 * KIB)
GEMMA_27B = Model(62, 131_072, 237 * MIB, 0, 1103 * MIB, 80 * KIB, 416 * MIB, has_window=True)
HYBRID_27B = Model(64, 262_144, 225 * MIB, 0, 995 * MIB, 64 * KIB, 150 * MIB)
MODELS = [LLAMA_8B, LLAMA_70B, QWEN_30B_A3B, GEMMA_27B, HYBRID_27B]


@pytest.mark.parametrize("model", [LLAMA_8B, QWEN_30B_A3B, HYBRID_27B])
def test_a_large_card_gets_all_of_a_model_at_its_full_length(model):
    placement, _, _, given_up = model.fit([80])
    assert (placement.pool, placement.slots, placement.layers) == (model.length, 16, (model.layers + 1,))
    assert (placement.host_experts, given_up) == (0, ())


def test_context_goes_before_any_weight_and_no_slot_goes_in_vain():
    placement, footprints, _, given_up = LLAMA_8B.fit([16])
    assert (placement.slots, placement.layers) == (16, (33,))
    assert 14 * GIB < sum(footprints[0]) <= 15 * GIB
    assert given_up == (
        f"a pool of {placement.pool} tokens in place of 131072 (--ctx, or a smaller --kv-type)",
    )


def test_an_8_gb_card_under_a_moe_model_keeps_all_attention_and_an_agents_context():
    placement, footprints, _, given_up = QWEN_30B_A3B.fit([8])
    assert (placement.pool, placement.layers, placement.batch) == (32_768, (49,), 1024)
    assert 7 * GIB - QWEN_30B_A3B.experts < sum(footprints[0]) <= 7 * GIB
    assert f"the experts of {placement.host_experts} layers are in RAM" in given_up[1]


def test_layers_go_only_once_all_experts_have():
    placement = QWEN_30B_A3B.fit([4]).placement
    assert placement.host_experts == 48
    assert 20 < placement.layers[0] < 49


def test_a_dense_model_larger_than_the_card_is_shared_with_the_ram():
    placement, footprints, _, given_up = LLAMA_70B.fit([24], ram=64)
    assert (placement.pool, placement.host_experts) == (32_768, 0)
    assert 22 * GIB < sum(footprints[0]) <= 23 * GIB
    assert f"{81 - placement.layers[0]} of 81 layers are in RAM" in given_up[1]


def test_a_card_that_is_full_is_left_alone():
    assert LLAMA_8B.fit([1.2]).placement.layers == ()


@pytest.mark.parametrize(
    ("model", "cards"), [(LLAMA_70B, [24, 12]), (QWEN_30B_A3B, [8, 8]), (QWEN_30B_A3B, [6, 12])]
)
def test_two_cards_are_both_filled(model, cards):
    footprints = model.fit(cards, ram=64).footprints
    assert all(size - 2 < sum(one) / GIB <= size - 1 for size, one in zip(cards, footprints, strict=False))


@pytest.mark.parametrize("model", [GEMMA_27B, HYBRID_27B])
def test_ids_and_slots_go_before_context(model):
    tight, enough = model.fit([24]), model.fit([30 if model is GEMMA_27B else 34.5])
    assert (tight.placement.slots, tight.placement.ids, tight.id_bytes // MIB) in [
        (4, 6, 415),
        (4, 6, 416),
        (4, 6, 150),
    ]
    assert 32_768 < tight.placement.pool < model.length == enough.placement.pool
    assert 4 < enough.placement.slots < 16
    assert "--slots" in enough.given_up[0]


@pytest.mark.parametrize("ctx", [8192, 32_768, 131_072])
def test_windows_take_little_more_than_llama_servers_four_whatever_is_free(ctx):
    placement, footprints, *_ = GEMMA_27B.fit([80], ctx=ctx, kv_tokens=ctx)
    assert sum(footprints[0]) <= 1.2 * (sum(footprints[0]) - (placement.ids - 4) * GEMMA_27B.state)


def test_rollback_is_had_only_with_a_proposer_and_room():
    rollbacks = [
        HYBRID_27B.fit([size], has_proposer=has).placement.rollback
        for size, has in [(80, True), (80, False), (24, True)]
    ]
    assert rollbacks == [3, 0, 0]


def test_weights_that_take_over_half_of_the_ram_leave_the_context_that_fits():
    placement, (footprint,), *_ = QWEN_30B_A3B.fit(ram=26)
    assert placement.pool >= 32_768
    assert sum(footprint) <= 24 * GIB


def test_a_long_context_leaves_ram_for_others():
    placement, (footprint,), *_ = LLAMA_8B.fit(ram=24)
    assert 32_768 < placement.pool < 131_072
    assert sum(footprint) + footprint.context <= 22 * GIB


def test_a_gpu_that_shares_the_ram_counts_against_both():
    placement = LLAMA_8B.fit([11], ram=9, is_in_ram=True).placement
    assert placement.layers == (33,)
    assert 2048 < placement.pool < 32_768


def test_weights_beyond_the_ram_run_from_their_file_with_a_warning():
    placement, _, _, given_up = QWEN_30B_A3B.fit(ram=16)
    assert (placement.pool, placement.is_paged) == (32_768, True)
    assert "too little memory" in given_up[-1]


def test_what_is_set_is_kept_and_the_rest_gives_way():
    placement = GEMMA_27B.fit([24], slots=12, ctx=65_536, batch=256).placement
    assert (placement.slots, placement.pool, placement.batch) == (12, 65_536, 256)
    assert placement.layers[0] < 63
    assert QWEN_30B_A3B.fit([8], gpu_layers=99).placement.host_experts > 30
    assert QWEN_30B_A3B.fit([8], cpu_moe_layers=10).placement.host_experts == 10
    assert LLAMA_8B.fit([24, 24], tensor_split="2,1").placement.layers == (22, 11)


@pytest.mark.parametrize(
    ("cards", "settings", "words"),
    [
        ([24], {"gpu_layers": 99}, r"GiB of the card, which has 24.0 GiB"),
        ([], {"kv_tokens": 10**6}, "of RAM"),
    ],
)
def test_settings_that_cannot_fit_are_refused_with_the_figures(cards, settings, words):
    with pytest.raises(ModelError, match=words):
        LLAMA_70B.fit(cards, ram=64, **settings)


@given(st.sampled_from(MODELS), st.lists(st.floats(1, 100), max_size=4), st.floats(16, 256), st.booleans())
def test_no_card_is_ever_overfilled_and_things_go_in_their_order(model, cards, ram, has_proposer):
    placement, footprints, _, given_up = model.fit(cards, ram, has_proposer=has_proposer)
    assert all(sum(one) <= (size - 1) * GIB for size, one in zip(cards, footprints, strict=False))
    assert placement.slots < placement.sequence_ids
    if cards and (placement.host_experts or sum(placement.layers) <= model.layers):
        assert placement.pool <= 32_768
    if placement.pool < model.length:
        assert placement.slots == (4 if model.state else 16)
        assert any("pool" in what for what in given_up)


def test_layers_return_to_a_gpu_once_a_short_ram_has_shrunk_the_pool():
    placement = LLAMA_8B.fit([6.5], ram=7.3, is_in_ram=True).placement
    assert (placement.layers, placement.batch, placement.is_paged) == ((33,), 512, False)


def test_paged_weights_get_most_of_the_ram_and_cannot_be_copied_into_it():
    placement, (footprint,), *_ = LLAMA_8B.fit(ram=6.5)
    assert placement.is_paged
    assert footprint.context < 1.2 * GIB
    with pytest.raises(ModelError, match="of RAM"):
        QWEN_30B_A3B.fit(ram=16, load_mode="none")
