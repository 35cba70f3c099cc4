import json
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize
from llama_cpp import Llama

from killcord.models.importer import tensors
from models import numpy_llama
from models.checkpoints import (
    CONFIG,
    find,
    random_weights,
    refusal,
    tensor_types,
    write_checkpoint,
    write_json,
    write_safetensors,
)

TOKENS = list(range(3, 400, 10))
ROUNDING = 0.005  # llama.cpp keeps keys and values as F16.
EIGHT_BIT_ROUNDING = 0.04  # It multiplies quantized weights with activations of eight bits.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def error(model, config, weights):
    """The distance of llama.cpp's logits from the yardstick's, relative to their size."""
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "logits_all": True, "verbose": False}
    with closing(Llama(str(find(model).path), **options)) as llama:
        llama.eval(TOKENS)
        got = llama.scores[: len(TOKENS)]
    expected = numpy_llama.logits(config, weights, TOKENS)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shards": 3},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": None},
        {"num_key_value_heads": 1},
        {"head_dim": 32},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rms_norm_eps": 0.1},
        {"rope_theta": 500},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    ],
    ids=str,
)
def test_logits_are_those_of_the_checkpoint(folder, settings):
    assert error(folder, *write_checkpoint(folder, **settings)) < ROUNDING


@pytest.mark.parametrize("other", [{"rope_theta": 500}, {"rope_scaling": LLAMA3_ROPE}])
def test_the_comparison_notices_a_wrong_rotation(folder, other):
    config, weights = write_checkpoint(folder)
    assert error(folder, config | other, weights) > 10 * ROUNDING


@pytest.mark.parametrize(("dtype", "bound"), [("F32", ROUNDING), ("F16", ROUNDING), ("BF16", 0.02)])
def test_a_checkpoint_keeps_its_precision(folder, dtype, bound):
    assert error(folder, *write_checkpoint(folder, dtype=dtype, attention_bias=True)) < bound
    types = tensor_types(find(folder))
    assert types["blk.0.attn_q.weight"] == types["output.weight"] == dtype
    assert types["blk.0.attn_norm.weight"] == types["blk.0.attn_q.bias"] == "F32"


@pytest.mark.parametrize("quant", ["f32", "F16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "q4_0"])
def test_a_named_quant_is_written(folder, quant):
    config, weights = write_checkpoint(folder, dtype="BF16")
    is_float = quant.upper().startswith("F")
    for name, values in weights.items():
        if values.ndim == 2 and not is_float:
            kind = GGMLQuantizationType["Q8_0" if name == "lm_head.weight" else quant.upper()]
            weights[name] = dequantize(quantize(values, kind), kind)
    assert error(f"{folder}:{quant}", config, weights) < (ROUNDING if is_float else EIGHT_BIT_ROUNDING)
    model = find(f"{folder}:{quant}")
    assert model.name == f"tiny:{quant}"
    assert tensor_types(model)["blk.1.ffn_down.weight"] == quant.upper()


def test_a_quant_spares_the_output_and_rows_that_do_not_fit_its_blocks(folder):
    write_checkpoint(folder, intermediate_size=80, tie_word_embeddings=True)
    types = tensor_types(find(f"{folder}:Q4_0"))
    assert types["blk.0.ffn_up.weight"] == "Q4_0"
    assert types["blk.0.ffn_down.weight"] == "F32"
    assert types["token_embd.weight"] == "Q8_0"


def test_tensors_larger_than_a_chunk_come_out_whole(folder, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 1000)
    assert error(folder, *write_checkpoint(folder, attention_bias=True)) < ROUNDING


def test_memory_stays_below_one_large_tensor(folder):
    _, weights = write_checkpoint(folder, intermediate_size=100_000, num_hidden_layers=1)
    tracemalloc.start()
    try:
        find(f"{folder}:F16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights["model.layers.0.mlp.up_proj.weight"].nbytes


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_matrix_may_be_stored_under_either_name(folder, stored):
    config, weights = write_checkpoint(folder, tie_word_embeddings=True)
    others = dict(weights)
    tied = others.pop("model.embed_tokens.weight")
    write_safetensors(folder / "model.safetensors", others | {f"{name}.weight": tied for name in stored})
    assert error(folder, config, weights) < ROUNDING


def test_stored_rotary_frequencies_are_passed_over(folder):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    assert error(folder, *write_checkpoint(folder, weights=random_weights(CONFIG) | stale)) < ROUNDING


def test_json_files_may_start_with_a_bom(folder):
    config, weights = write_checkpoint(folder, shards=2)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert error(folder, config, weights) < ROUNDING


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "qwen2"}, "'qwen2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 2}}, "mscale"),
        ({"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 4.0}}, "high_freq_factor"),
        ({"rope_scaling": LLAMA3_ROPE, "rope_parameters": {"rope_type": "default"}}, "disagree"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "size 15"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 128}, "has shape (96, 64)"),
        ({"num_hidden_layers": 3}, "lacks tensor 'model.layers.2."),
        ({"num_hidden_layers": 1}, "tensor 'model.layers.1."),
        ({"mlp_bias": True}, "lacks tensor 'model.layers.0.mlp.gate_proj.bias'"),
        ({"tie_word_embeddings": True}, "lm_head.weight is not the embedding"),
    ],
    ids=str,
)
def test_settings_that_are_not_understood_are_refused(folder, import_cache, settings, cause):
    write_checkpoint(folder)
    write_json(folder / "config.json", CONFIG | settings)
    message = refusal(folder)
    assert cause in message
    assert "Use a GGUF" in message
    assert not import_cache.exists()


@pytest.mark.parametrize("name", ["self_attn.q_proj.bias", "self_attn.q_norm.weight"])
def test_no_tensor_is_dropped(folder, name):
    write_checkpoint(folder, weights=random_weights(CONFIG) | {f"model.layers.0.{name}": np.ones(64)})
    assert name in refusal(folder)


def test_integer_weights_are_refused(folder):
    write_checkpoint(folder, dtype="I8")
    assert "is I8" in refusal(folder)


def test_values_too_large_for_the_quant_are_refused(folder):
    weights = random_weights(CONFIG)
    weights["lm_head.weight"][5, 5] = 1e6
    write_checkpoint(folder, weights=weights)
    assert "that F16 cannot hold" in refusal(f"{folder}:F16")


def test_a_quant_that_cannot_be_written_is_refused_by_name(folder):
    write_checkpoint(folder)
    message = refusal(f"{folder}:Q4_K_M")
    assert "'Q4_K_M'" in message
    assert "Q8_0" in message


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut off"),
        ("model.safetensors", lambda data: data[:50], "cut off"),
        ("model.safetensors", lambda _: b"", "is empty"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", lambda data: data[:500], "not valid JSON"),
        ("config.json", lambda _: b"<!DOCTYPE html>\n<html>", "web page"),
        ("config.json", lambda _: b"[]", "not understood"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, cause):
    write_checkpoint(folder)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    message = refusal(folder)
    assert file in message
    assert cause in message


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"])
def test_a_missing_file_is_named(folder, file):
    write_checkpoint(folder, shards=2)
    (folder / file).unlink()
    assert file in refusal(folder)


def test_an_index_cannot_name_a_file_outside_the_model(folder):
    write_checkpoint(folder, shards=2)
    index = folder / "model.safetensors.index.json"
    write_safetensors(folder.parent / "other.safetensors", {"extra": np.ones(4)})
    write_json(
        index, {"weight_map": json.loads(index.read_text())["weight_map"] | {"extra": "../other.safetensors"}}
    )
    assert "lacks '../other.safetensors'" in refusal(folder)
