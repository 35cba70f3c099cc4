"""Tiny Llama checkpoints with random weights, and what the tests do with them."""

import json
import math
from functools import cache

import numpy as np
import pytest
from gguf import GGUFReader

from killcord.models import find_model
from killcord.values.errors import ModelError
from models.tokenizer_files import STYLES

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}


class Stop(BaseException):
    """What a `report` raises, as trio.Cancelled is no Exception either."""


def find(model, report=lambda progress: None, **options):
    return find_model(model, report, **options)


def refusal(model):
    with pytest.raises(ModelError) as caught:
        find(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def metadata(model):
    return {name: field.contents() for name, field in GGUFReader(model.path).fields.items()}


def tensor_types(model):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(model.path).tensors}


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def random_weights(config, seed=0):
    """Of few enough bits that F32, F16 and BF16 all hold them exactly."""
    random = np.random.default_rng(seed)
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * head_size(config)
    keys = (config["num_key_value_heads"] or config["num_attention_heads"]) * head_size(config)
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            shapes[f"model.layers.{index}.{name}.weight"] = shape
            if len(shape) == 2 and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
    return {
        name: (random.integers(-32, 33, shape) / 128 + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_safetensors(path, weights, dtype="F32"):
    header, body = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        if dtype == "BF16":
            data = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        else:
            data = values.astype({"F32": np.float32, "F16": np.float16, "I8": np.int8}[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(body), len(body + data)]}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def write_json(path, content):
    path.write_text(json.dumps(content))


@cache
def _tokenizer_text(style):
    return json.dumps(STYLES[style]())


def tokenizer_file(style="gpt-2"):
    return json.loads(_tokenizer_text(style))


def write_checkpoint(folder, *, tokenizer=None, weights=None, dtype="F32", shards=1, **settings):
    config = CONFIG | settings
    weights = weights or random_weights(config)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer or tokenizer_file())
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
        return config, weights
    per_shard = math.ceil(len(weights) / shards)
    places = {it: f"model-{n // per_shard + 1:05}-of-{shards:05}.safetensors" for n, it in enumerate(weights)}
    for file in set(places.values()):
        write_safetensors(folder / file, {it: weights[it] for it in weights if places[it] == file}, dtype)
    write_json(folder / "model.safetensors.index.json", {"weight_map": places})
    return config, weights
