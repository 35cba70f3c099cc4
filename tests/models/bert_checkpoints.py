"""Tiny sentence-transformers checkpoints of BERT with random weights."""

import json
import string

import numpy as np

from models.checkpoints import write_json, write_safetensors

SPECIALS = ["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"]  # Not at llama.cpp's default ids.
_LETTERS = string.ascii_letters + string.digits + "éÉßσςא한किか"
TOKENS = [
    *SPECIALS,
    *string.punctuation,
    *_LETTERS,
    *(f"##{letter}" for letter in _LETTERS),
    *("你", "好", "。", "boat", "Boat", "stop", "##ing", "##ped", "cafe", "café", "[unused0]"),
]
CONFIG = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "vocab_size": 224,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


def added_token(content, token_id, **options):
    flags = dict.fromkeys(("normalized", "lstrip", "rstrip", "single_word"), False)
    return {"content": content, "id": token_id, "special": True, **flags, **options}


def tokenizer_file(**normalizer):
    return {
        "version": "1.0",
        "added_tokens": [added_token(text, TOKENS.index(text)) for text in SPECIALS],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
            **normalizer,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 3], "sep": ["[SEP]", 1]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {text: token_id for token_id, text in enumerate(TOKENS)},
        },
    }


def modules(*kinds):
    return [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(kinds)
    ]


def random_weights(config):
    """Of few enough bits that F32, F16 and BF16 all hold them exactly."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    layer = {
        **{f"attention.self.{name}": (width, width) for name in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (inner, width),
        "output.dense": (width, inner),
        "output.LayerNorm": (width,),
    }
    biased = {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}
    for index in range(config["num_hidden_layers"]):
        biased |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], width),
        "embeddings.position_embeddings.weight": (config["max_position_embeddings"], width),
        "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], width),
        **{f"{name}.weight": shape for name, shape in biased.items()},
        **{f"{name}.bias": shape[:1] for name, shape in biased.items()},
    }
    random = np.random.default_rng(0)
    return {
        name: (random.integers(-32, 33, shape) / 128 + ("Norm.weight" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_bert(folder, *, prefix="", dtype="F32", **settings):
    config = CONFIG | settings
    weights = random_weights(config)
    write_safetensors(folder / "model.safetensors", {prefix + it: weights[it] for it in weights}, dtype)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer_file())
    write_json(folder / "modules.json", modules("Transformer", "Pooling", "Normalize"))
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    return config, weights


def amend(path, change):
    """An object is merged into the file, anything else replaces it, and None removes it."""
    if change is None:
        path.unlink()
    elif isinstance(change, dict) and path.exists():
        write_json(path, json.loads(path.read_bytes()) | change)
    else:
        write_json(path, change)
