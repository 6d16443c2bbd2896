"""Attention and the whole model in a few lines of float64. Nothing here is shared with the product."""

import math
from functools import partial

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


def lora_a_of(config, projection):
    """The module whose A serves a projection such as "mlp.up", or None."""
    block, part = projection.rsplit(".", 1)
    own = {"output": "o_proj", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"}.get(part, f"{part[0]}_proj")
    targets = config.lora_targets or [own]
    if "qkv_proj" in targets and part in ("query", "key", "value"):
        return f"{block}.query_key_value"
    if "gate_up_proj" in targets and part in ("gate", "up"):
        return f"{block}.gate_up"
    return projection if own in targets else None


def expert_count(config, layer):
    if (layer + 1) % config.expert_interval or layer in (config.layers_without_experts or ()):
        return 0
    count = (config.num_experts * config.num_layers)[layer // config.expert_interval]
    return count if count > 1 else 0


def router_probabilities(name, x, logits):
    """tests/training/near_ties.py replaces it, and needs the router's name and input."""
    return logits.softmax(2)


def balance_loss(probabilities, topk):
    """Of one layer's [tokens, experts]."""
    counted = probabilities.topk(topk if topk > 2 else 1).indices
    shares = F.one_hot(counted, probabilities.size(1)).double().mean((0, 1))
    return probabilities.size(1) * (probabilities.mean(0) * shares).sum()


def random_weights(config, seed=0):
    """Every logical tensor, large and with no zero bias. The names are those of checkpoint format 1."""
    h, d, ffn = config.hidden_size, config.kv_channels, config.ffn_hidden_size
    q, kv = config.num_attention_heads * d, config.num_key_value_heads * d
    linears = {"attention.query": (q, h), "attention.key": (kv, h), "attention.value": (kv, h)}
    linears |= {"attention.output": (h, q)}

    def mlp(name, width):
        gate = {f"{name}.gate": (width, h)} if config.swiglu or config.geglu else {}
        return {f"{name}.up": (width, h), f"{name}.down": (h, width), **gate}

    shapes, norms = {"word_embeddings.weight": (config.vocab_size, h)}, {"final_norm": h}
    if config.add_position_embedding and not config.use_rotary_position_embeddings:
        shapes["position_embeddings.weight"] = (config.max_position_embeddings, h)
    if config.untie_embeddings_and_output_weights:
        shapes["output_layer.weight"] = (config.vocab_size, h)
    for layer in range(config.num_layers):
        kinds = {"before": ["norm"], "after": ["output_norm"], "both": ["norm", "output_norm"]}[config.norm_placement]
        norms |= {f"layers.{layer}.{branch}_{kind}": h for branch in ("attention", "mlp") for kind in kinds}
        if config.qk_layernorm or config.qk_layernorm_all_heads:
            for part, width in (("query", q), ("key", kv)):
                norms[f"layers.{layer}.attention.{part}_norm"] = width if config.qk_layernorm_all_heads else d
        experts, mlps = expert_count(config, layer), {}
        for expert in range(experts):
            mlps |= mlp(f"mlp.experts.{expert}", config.moe_ffn_hidden_size or ffn)
        if experts:
            shapes[f"layers.{layer}.mlp.router.weight"] = (experts, h)
            if config.moe_shared_expert_intermediate_size or config.mlp_type == "residual":
                mlps |= mlp("shared_expert.mlp", config.moe_shared_expert_intermediate_size or ffn)
            if config.moe_shared_expert_gate:
                shapes[f"layers.{layer}.shared_expert.scale.weight"] = (1, h)
            if config.mlp_type == "residual":
                shapes |= {
                    f"layers.{layer}.shared_expert.mix.weight": (2, h),
                    f"layers.{layer}.shared_expert.mix.bias": (2,),
                }
        for name, shape in (linears | (mlps or mlp("mlp", ffn))).items():
            shapes[f"layers.{layer}.{name}.weight"] = shape
            if config.lora_rank and ".experts." not in name and (owner := lora_a_of(config, name)):
                shapes[f"layers.{layer}.{owner}.lora_A"] = (config.lora_rank, shape[1])
                shapes[f"layers.{layer}.{name}.lora_B"] = (shape[0], config.lora_rank)
            is_qkv = name in ("attention.query", "attention.key", "attention.value")
            if config.add_qkv_bias if is_qkv and config.add_qkv_bias is not None else config.add_bias_linear:
                shapes[f"layers.{layer}.{name}.bias"] = shape[:1]
    for name, width in norms.items():
        kinds = ["weight", "bias"] if config.normalization == "layernorm" else ["weight"]
        shapes |= {f"{name}.{kind}": (width,) for kind in kinds}
    centre = 0 if config.apply_layernorm_1p else 1
    generator = torch.Generator().manual_seed(seed)
    return {
        name: 0.2 * torch.randn(shape, generator=generator, device="cpu") + centre * name.endswith("norm.weight")
        for name, shape in shapes.items()
    }


def frequencies(config, lengths, is_local):
    """Those of the rotating pairs of channels, and the factor on the result of turning them."""
    half = int(config.kv_channels * config.rotary_percent) // 2
    pairs = torch.arange(half).double()
    if is_local and config.rope_local_theta:
        return config.rope_local_theta ** (-pairs / half), 1
    plain = config.rope_theta ** (-pairs / half)
    stretch, original = config.rope_scaling_factor, config.rope_original_max_position_embeddings
    if config.rope_scaling == "longrope":
        short, long = (torch.tensor(each).double() for each in (config.rope_short_factors, config.rope_long_factors))
        divisors = torch.where(lengths.T[:, :, None, None] > original, long, short)
        return plain / divisors, config.rope_attention_factor or (1 + math.log(stretch, original)) ** 0.5
    if config.rope_scaling == "yarn":
        turns = config.rope_beta_fast, config.rope_beta_slow
        first, last = (half * math.log(original / (2 * math.pi * count), config.rope_theta) for count in turns)
        first, last = (math.floor(first), math.ceil(last)) if config.rope_truncate else (first, last)
        first, last = max(first, 0), min(last, 2 * half - 1)
        slowed = ((pairs - first) / (last - first)).clamp(0, 1)
        return plain * (1 - slowed + slowed / stretch), config.rope_attention_factor or 1 + 0.1 * math.log(stretch)
    assert config.rope_scaling in (None, "linear")
    return plain / stretch if config.rope_scaling else plain, 1


def transformer(config, w, x, visible, positions, bias=0.0, lengths=None, windows=False, routers=None):
    """[s, b, h] to the final hidden states and each layer's (key, value). `lengths` are LongRoPE's, [b, s].

    Each expert layer appends its probabilities, [b, s, experts], to the list `routers`.
    """
    lengths = (positions.max() + 1).view(1, 1) if lengths is None else lengths

    def linear(name, x):
        weight = w[f"{name}.weight"]
        if f"{name}.lora_B" in w:
            _, layer, projection = name.split(".", 2)
            update = w[f"{name}.lora_B"] @ w[f"layers.{layer}.{lora_a_of(config, projection)}.lora_A"]
            weight = weight + update * (config.lora_alpha or config.lora_rank) / config.lora_rank
        return F.linear(x, weight, w.get(f"{name}.bias"))

    def norm(name, x):
        if f"{name}.weight" not in w:
            return x
        x = x - x.mean(-1, keepdim=True) if config.normalization == "layernorm" else x
        x = x / (x.square().mean(-1, keepdim=True) + config.layernorm_epsilon).sqrt()
        return x * (w[f"{name}.weight"] + config.apply_layernorm_1p) + w.get(f"{name}.bias", 0)

    def heads(name, x):
        x = linear(name, x)
        if config.qk_layernorm_all_heads:
            return norm(f"{name}_norm", x).unflatten(2, (-1, config.kv_channels))
        return norm(f"{name}_norm", x.unflatten(2, (-1, config.kv_channels)))

    def rotate(x, layer, is_local):
        if not config.use_rotary_position_embeddings or layer in (config.layers_without_rotary or ()):
            return x
        speeds, factor = frequencies(config, lengths, is_local)
        half, angles = speeds.size(-1), positions.T[:, :, None, None] * speeds
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles) * factor
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def mlp(name, x):
        up = linear(f"{name}.up", x)
        is_tanh = config.openai_gelu or (config.add_bias_linear and config.bias_gelu_fusion)
        activation = F.silu if config.swiglu else partial(F.gelu, approximate="tanh" if is_tanh else "none")
        is_gated = config.swiglu or config.geglu
        return linear(f"{name}.down", up * activation(linear(f"{name}.gate", x)) if is_gated else activation(up))

    def mlp_or_experts(name, x):
        if f"{name}.mlp.router.weight" not in w:
            return mlp(f"{name}.mlp", x)
        probabilities = router_probabilities(f"{name}.mlp.router", x, linear(f"{name}.mlp.router", x))
        if routers is not None:
            routers.append(probabilities.transpose(0, 1))
        weights = probabilities * F.one_hot(probabilities.topk(config.topk).indices, probabilities.size(2)).sum(2)
        if config.topk > 1 if config.moe_router_pre_softmax is None else not config.moe_router_pre_softmax:
            weights = weights / weights.sum(2, keepdim=True)
        routed = sum(weight * mlp(f"{name}.mlp.experts.{e}", x) for e, weight in enumerate(weights.split(1, 2)))
        if f"{name}.shared_expert.mlp.up.weight" not in w:
            return routed
        shared = mlp(f"{name}.shared_expert.mlp", x)
        if config.mlp_type == "residual":
            mix = linear(f"{name}.shared_expert.mix", x).softmax(2)
            return mix[..., :1] * routed + mix[..., 1:] * shared
        return routed + shared * (
            linear(f"{name}.shared_expert.scale", x).sigmoid() if config.moe_shared_expert_gate else 1
        )

    cache = []
    for layer in range(config.num_layers):
        name, local_layers = f"layers.{layer}", config.attention_window_layers
        is_local = config.attention_window and (local_layers is None or layer in local_layers)
        seen = visible & visibility(len(x), len(x), window=config.attention_window) if is_local and windows else visible
        y = norm(f"{name}.attention_norm", x)
        q, k, v = (heads(f"{name}.attention.{part}", y) for part in ("query", "key", "value"))
        cache.append((rotate(k, layer, is_local), v))
        attended = attention(rotate(q, layer, is_local), *cache[-1], seen, bias, config.attention_scale)
        after = x + norm(f"{name}.attention_output_norm", linear(f"{name}.attention.output", attended.flatten(2)))
        y = norm(f"{name}.mlp_norm", x if config.parallel_residual else after)
        x = after + norm(f"{name}.mlp_output_norm", mlp_or_experts(name, y))
    return norm("final_norm", x), cache


def gpt(config, w, ids, segments=None, positions=None, visible=None, bias=0.0, lengths=None, routers=None):
    """Logits [b, s, vocabulary] and the cache."""
    length = ids.size(1)
    if positions is None:
        positions = torch.arange(length)[None] if segments is None else ((segments != 0).cumsum(1) - 1).clamp(min=0)
    x = w["word_embeddings.weight"][ids.T] * config.embedding_scale
    if "position_embeddings.weight" in w:
        x = x + w["position_embeddings.weight"][positions.T]
    windows = visible is None  # a mask of pairs replaces them
    visible = visibility(length, length, segments) if visible is None else visible
    hidden, cache = transformer(config, w, x, visible, positions, bias, lengths, windows, routers)
    return (hidden @ w.get("output_layer.weight", w["word_embeddings.weight"]).T).transpose(0, 1), cache


def token_losses(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def leaves(weights):
    """Beside an adapter, the other weights are frozen."""
    trained = [name for name in weights if ".lora_" in name] or weights
    device = torch.empty(0).device
    return {name: tensor.to(device, torch.float64).requires_grad_(name in trained) for name, tensor in weights.items()}
