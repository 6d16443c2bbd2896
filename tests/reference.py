"""Attention and the whole model in a few lines of float64. Nothing here is shared with the product."""

import torch
import torch.nn.functional as F


def attention(q, k, v, visible, bias=0.0, scale=None):
    """q, k, v are [s, b, heads, d] and `visible` is [b or 1, heads or 1, queries, keys]."""
    k, v = (t.repeat_interleave(q.size(2) // k.size(2), 2) for t in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * (scale or q.size(3) ** -0.5) + bias
    sees = visible.any(-1, keepdim=True)
    weights = scores.masked_fill(~visible, -torch.inf).masked_fill(~sees, 0).softmax(-1) * sees
    return torch.einsum("bhqk,kbhd->qbhd", weights, v)


def visibility(queries, keys, segments=None, causal=True, window=None):
    """The queries are the last of the keys."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = (((distance >= 0) | (not causal)) & (distance < (window or keys + queries)))[None, None]
    if segments is None:
        return visible
    own = segments[:, None, keys - queries :, None]
    return visible & (own == segments[:, None, None]) & (own != 0)


def random_weights(config, seed=0):
    """Every logical tensor, large and with no zero bias. The names are those of checkpoint format 1."""
    h, d, ffn = config.hidden_size, config.kv_channels, config.ffn_hidden_size
    q, kv = config.num_attention_heads * d, config.num_key_value_heads * d
    linears = {"attention.query": (q, h), "attention.key": (kv, h), "attention.value": (kv, h)}
    linears |= {"attention.output": (h, q), "mlp.up": (ffn, h), "mlp.down": (h, ffn)}
    linears |= {"mlp.gate": (ffn, h)} if config.swiglu else {}
    shapes, norms = {"word_embeddings.weight": (config.vocab_size, h)}, ["final_norm"]
    if config.add_position_embedding and not config.use_rotary_position_embeddings:
        shapes["position_embeddings.weight"] = (config.max_position_embeddings, h)
    if config.untie_embeddings_and_output_weights:
        shapes["output_layer.weight"] = (config.vocab_size, h)
    for layer in range(config.num_layers):
        norms += [f"layers.{layer}.attention_norm", f"layers.{layer}.mlp_norm"]
        if config.qk_layernorm:
            norms += [f"layers.{layer}.attention.query_norm", f"layers.{layer}.attention.key_norm"]
        for name, shape in linears.items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
            if config.add_bias_linear:
                shapes[f"layers.{layer}.{name}.bias"] = shape[:1]
    for name in norms:
        kinds = ["weight", "bias"] if config.normalization == "layernorm" else ["weight"]
        shapes |= {f"{name}.{kind}": (d if ".attention." in name else h,) for kind in kinds}
    generator = torch.Generator().manual_seed(seed)
    return {
        name: 0.2 * torch.randn(shape, generator=generator, device="cpu") + name.endswith("norm.weight")
        for name, shape in shapes.items()
    }


def transformer(config, w, x, visible, positions, bias=0.0):
    """[s, b, h] to the final hidden states and each layer's (key, value)."""

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x):
        x = x - x.mean(-1, keepdim=True) if config.normalization == "layernorm" else x
        x = x / (x.square().mean(-1, keepdim=True) + config.layernorm_epsilon).sqrt()
        return x * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def rotate(x):
        if not config.use_rotary_position_embeddings:
            return x
        half = int(config.kv_channels * config.rotary_percent) // 2
        angles = positions.T[:, :, None, None] * config.rope_theta ** (-torch.arange(half).double() / half)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    cache = []
    for name in (f"layers.{layer}" for layer in range(config.num_layers)):
        y = norm(f"{name}.attention_norm", x)
        q, k, v = (
            linear(f"{name}.attention.{part}", y).unflatten(2, (-1, config.kv_channels))
            for part in ("query", "key", "value")
        )
        if config.qk_layernorm:
            q, k = norm(f"{name}.attention.query_norm", q), norm(f"{name}.attention.key_norm", k)
        cache.append((rotate(k), v))
        x = x + linear(f"{name}.attention.output", attention(rotate(q), *cache[-1], visible, bias).flatten(2))
        y = norm(f"{name}.mlp_norm", x)
        up = linear(f"{name}.mlp.up", y)
        if config.swiglu:
            up = up * F.silu(linear(f"{name}.mlp.gate", y))
        else:
            is_tanh = config.openai_gelu or (config.add_bias_linear and config.bias_gelu_fusion)
            up = F.gelu(up, approximate="tanh" if is_tanh else "none")
        x = x + linear(f"{name}.mlp.down", up)
    return norm("final_norm", x), cache


def gpt(config, w, ids, segments=None, positions=None, visible=None, bias=0.0):
    """Logits [b, s, vocabulary] and the cache."""
    length = ids.size(1)
    if positions is None:
        positions = torch.arange(length)[None] if segments is None else ((segments != 0).cumsum(1) - 1).clamp(min=0)
    x = w["word_embeddings.weight"][ids.T]
    if "position_embeddings.weight" in w:
        x = x + w["position_embeddings.weight"][positions.T]
    visible = visibility(length, length, segments) if visible is None else visible
    hidden, cache = transformer(config, w, x, visible, positions, bias)
    return (hidden @ w.get("output_layer.weight", w["word_embeddings.weight"]).T).transpose(0, 1), cache


def token_losses(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def leaves(weights):
    return {name: tensor.to(torch.empty(0).device, torch.float64).requires_grad_() for name, tensor in weights.items()}
