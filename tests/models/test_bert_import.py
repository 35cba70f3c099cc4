import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from llama_cpp import Llama

from models import numpy_bert
from models.bert_checkpoints import amend, modules, write_bert
from models.checkpoints import find, metadata, refusal, tensor_types, write_safetensors

REFERENCE = json.loads(Path(__file__).with_name("minilm_reference.json").read_bytes())
TEXT = "The boat stopped at a café, 12 miles on."
POOLING = "1_Pooling/config.json"
INPUT = "sentence_bert_config.json"
REPO = "owner/model"
ROUNDING = 0.002  # llama.cpp looks GELU up in a table of F16.


def load(path):
    return closing(Llama(str(path), embedding=True, n_ctx=0, n_threads=1, n_threads_batch=1, verbose=False))


def error(model, config, weights, pool=lambda states: states.mean(0), text=TEXT):
    """The distance of llama.cpp's vector from the yardstick's, relative to its size."""
    with load(find(model).path) as llama:
        got, tokens = llama.embed(text, truncate=False), llama.tokenize(text.encode())
    expected = pool(numpy_bert.hidden_states(config, weights, tokens))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "settings",
    [{}, {"prefix": "bert."}, {"layer_norm_eps": 0.1}, {"type_vocab_size": 1}, {"num_attention_heads": 2}],
    ids=str,
)
def test_vectors_are_those_of_a_plain_forward_pass(folder, settings):
    assert error(folder, *write_bert(folder, **settings)) < ROUNDING


@pytest.mark.parametrize(
    ("dtype", "quant", "limit"), [("F16", "F16", ROUNDING), ("BF16", "BF16", 0.01), ("F32", "Q8_0", 0.03)]
)
def test_narrower_types_stay_close(folder, dtype, quant, limit):
    assert error(f"{folder}:{quant}", *write_bert(folder, dtype=dtype)) < limit
    types = tensor_types(find(f"{folder}:{quant}"))
    assert (types["blk.0.ffn_up.weight"], types["token_types.weight"]) == (quant, "F32")


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_cls_pooling_takes_the_first_token_without_the_pooler(folder, pooling):
    config, weights = write_bert(folder)
    amend(folder / POOLING, pooling)
    assert error(folder, config, weights, lambda states: states[0]) < ROUNDING


@pytest.mark.parametrize(
    ("max_seq_length", "model_max_length", "length"),
    [(24, 16, 24), (None, 16, 16), (None, 10**30, 64), (None, None, 64), (128, None, 64)],
)
def test_the_context_is_as_long_as_the_reference_reads(folder, max_seq_length, model_max_length, length):
    config, weights = write_bert(folder)
    amend(folder / INPUT, {"max_seq_length": max_seq_length})
    amend(folder / "tokenizer_config.json", {"model_max_length": model_max_length})
    assert metadata(find(folder))["bert.context_length"] == length
    assert error(folder, config, weights, text="boat " * (length - 2)) < ROUNDING


def test_a_change_of_pooling_is_imported_again(folder):
    write_bert(folder)
    before = metadata(find(folder))["bert.pooling_type"]
    amend(folder / POOLING, {"pooling_mode": "cls"})
    assert metadata(find(folder))["bert.pooling_type"] != before


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"architectures": ["BertForMaskedLM"]}, "'BertForMaskedLM'"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "not 'BertModel'"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_attention_heads": 5}, "num_attention_heads"),
        ("modules.json", None, "no modules.json"),
        ("modules.json", modules("Transformer"), "its modules are"),
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "'Dense'"),
        ("modules.json", [{"type": "custom.Transformer"}, {"type": "custom.Pooling"}], "custom.Transformer"),
        ("modules.json", [it | {"path": "0"} for it in modules("Transformer", "Pooling")], "own folder"),
        (POOLING, None, f"no {POOLING}"),
        (POOLING, {"pooling_mode_mean_tokens": False}, "its pooling is []"),
        (POOLING, {"pooling_mode_cls_token": True}, "cls_token"),
        (POOLING, {"pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}, "max_tokens"),
        (POOLING, {"pooling_mode": "lasttoken"}, "lasttoken"),
        (INPUT, {"max_seq_length": 0}, "max_seq_length"),
        (INPUT, {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
        (
            "config_sentence_transformers.json",
            {"prompts": {"q": "q: "}, "default_prompt_name": "q"},
            "prompt",
        ),
        ("config_sentence_transformers.json", {"truncate_dim": 32}, "truncate_dim"),
    ],
)
def test_what_is_not_understood_is_refused_before_the_weights_come(hub, folder, file, change, cause):
    write_bert(folder)
    amend(folder / file, change)
    hub.publish(REPO, folder)
    message = refusal(REPO)
    assert cause in message
    assert "GGUF" in message
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("classifier.weight", np.ones((2, 64)), "is no part"),
        ("encoder.layer.1.output.dense.bias", None, "lacks"),
        ("embeddings.position_embeddings.weight", np.ones((32, 64)), "has shape"),
    ],
)
def test_other_tensors_than_the_config_implies_are_refused(folder, name, values, cause):
    _, weights = write_bert(folder)
    changed = {key: it for key, it in (weights | {name: values}).items() if it is not None}
    write_safetensors(folder / "model.safetensors", changed)
    message = refusal(folder)
    assert name in message
    assert cause in message


def test_only_what_is_needed_is_downloaded_and_then_it_starts_offline(hub, folder):
    write_bert(folder)
    amend(folder / INPUT, {"max_seq_length": 32})
    hub.publish(REPO, folder)
    needed = sorted(hub.repos[REPO])
    hub.repos[REPO] |= dict.fromkeys(("vocab.txt", "pytorch_model.bin", "onnx/model.onnx"), b"unused")
    model = find(REPO)
    assert sorted(hub.downloads) == needed

    hub.requests.clear()
    assert find(REPO) == model
    assert metadata(find(f"{REPO}:Q8_0"))["bert.context_length"] == 32
    assert hub.requests == []


@pytest.fixture(scope="module")
def real_model():
    """Of a wider scope than the mock hub, so it is found before that takes over."""
    return find(REFERENCE["embedding_model"])


def test_the_real_model_matches_the_reference(real_model):
    cases = REFERENCE["embeddings"]
    assert metadata(real_model)["bert.context_length"] == 256
    with load(real_model.path) as llama:
        vectors = np.array([llama.embed(case["text"], normalize=True) for case in cases])
    assert np.abs(vectors[:, :8] - [case["first8"] for case in cases]).max() < 5e-4
    assert np.abs(vectors @ vectors[0] - [case["cosine_to_first"] for case in cases]).max() < 5e-4
