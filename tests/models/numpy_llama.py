"""A Llama forward pass on the weights as transformers stores them: the yardstick for imports."""

import numpy as np

from models.checkpoints import head_size


def _frequencies(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10_000))
    size = head_size(config)
    frequencies = [theta ** (-2 * pair / size) for pair in range(size // 2)]
    if rope.get("rope_type") == "llama3":
        return np.array([_llama3_frequency(it, rope) for it in frequencies])
    return np.array(frequencies) / rope.get("factor", 1)


def _llama3_frequency(frequency, rope):
    wavelength, context = 2 * np.pi / frequency, rope["original_max_position_embeddings"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if wavelength < context / high:
        return frequency
    if wavelength > context / low:
        return frequency / rope["factor"]
    kept = (context / wavelength - low) / (high - low)
    return kept * frequency + (1 - kept) * frequency / rope["factor"]


def logits(config, weights, tokens):
    count, size = len(tokens), head_size(config)
    angles = np.outer(np.arange(count), _frequencies(config))

    def norm(x, name):
        return (
            x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x):
        x = x.reshape(count, -1, size).swapaxes(0, 1)
        return np.repeat(x, config["num_attention_heads"] // len(x), axis=0)

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    embedding = weights["model.embed_tokens.weight"]
    x = embedding[tokens].astype(np.float64)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(linear(normed, f"{layer}.self_attn.{it}_proj")) for it in "qkv")
        attention = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(size)))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(normed, f"{layer}.mlp.gate_proj"), linear(normed, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return norm(x, "model.norm") @ weights.get("lm_head.weight", embedding).T
