"""The MTP head of "tiny-qwen35-mtp", in NumPy."""

import numpy as np
from gguf import GGUFReader

from killcord.testing.random_weights import SHAPES

SHAPE = SHAPES["tiny-qwen35-mtp"]


def weights_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in GGUFReader(path).tensors}


def _normed(rows, weights):
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-6) * weights


def _sigmoid(values):
    return 1 / (1 + np.exp(-values))


def _rotated(heads):
    pairs = SHAPE.head_size // 8
    angles = np.arange(len(heads))[:, None, None] * 10_000 ** (-np.arange(pairs) / pairs)
    turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)


def head_guesses(weights, tokens, states, cells_seen=None):
    """The greedy guess after each token, which comes with one of `states`. `cells_seen` counts its own."""

    def own(name):
        return weights[f"blk.{SHAPE.layers}.{name}.weight"]

    count = len(tokens)
    embedded = _normed(weights["token_embd.weight"][tokens], own("nextn.enorm"))
    stream = np.hstack([embedded, _normed(states, own("nextn.hnorm"))]) @ own("nextn.eh_proj").T

    inputs = _normed(stream, own("attn_norm"))
    queries, gates = np.split((inputs @ own("attn_q").T).reshape(count, SHAPE.heads, -1), 2, -1)
    keys, values = (
        (inputs @ own(name).T).reshape(count, SHAPE.kv_heads, -1).repeat(SHAPE.heads // SHAPE.kv_heads, 1)
        for name in ("attn_k", "attn_v")
    )
    queries, keys = (
        _rotated(_normed(queries, own("attn_q_norm"))),
        _rotated(_normed(keys, own("attn_k_norm"))),
    )
    ages = np.subtract.outer(np.arange(count), np.arange(count))
    shares = np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(SHAPE.head_size))
    shares *= (ages >= 0) & (ages < (cells_seen or count))
    attended = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
    stream = stream + (attended * _sigmoid(gates)).reshape(count, -1) @ own("attn_output").T

    inputs = _normed(stream, own("post_attention_norm"))
    gate = inputs @ own("ffn_gate").T
    stream = stream + (gate * _sigmoid(gate) * (inputs @ own("ffn_up").T)) @ own("ffn_down").T
    return (_normed(stream, own("nextn.shared_head_norm")) @ weights["output.weight"].T).argmax(-1)
