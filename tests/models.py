"""Small models with awkward sizes, and ways to put logical tensors into them and take them out."""

from dataclasses import replace

import torch

from megatron.config import ModelConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.slices import load_logical, parameter_layouts
from tests import reference

GPT = ModelConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=8,
    kv_channels=8,
    ffn_hidden_size=50,
    vocab_size=101,
    make_vocab_size_divisible_by=8,
    max_position_embeddings=32,
    attention_dropout=0,
    hidden_dropout=0,
)
LLAMA = replace(
    GPT,
    num_attention_heads=9,
    num_key_value_heads=3,
    normalization="rmsnorm",
    swiglu=True,
    add_bias_linear=False,
    use_rotary_position_embeddings=True,
    untie_embeddings_and_output_weights=True,
)
MODELS = {"gpt": GPT, "llama": LLAMA}


def with_heads(queries, key_values, **changes):
    """Grouped heads together with biases and rotary."""
    heads = {"num_attention_heads": queries, "num_key_value_heads": key_values}
    return replace(GPT, **heads, use_rotary_position_embeddings=True, **changes)


def reader(weights):
    return lambda part: weights[part.name].narrow(part.dim, part.span.start, len(part.span))


def build(config, mesh=None, kind=GPTModel):
    """A model that holds `reference.random_weights(config)`."""
    model = kind(config, mesh=mesh or Mesh.single())
    load_logical(model, reader(reference.random_weights(config)))
    return model


def expected_weights(config):
    return reference.leaves(reference.random_weights(config))


def assert_matches(actual, expected, tolerance=1e-5, name=""):
    """Relative to the largest expected value, so that a small tensor is held to the same standard as a large one."""
    assert actual.shape == expected.shape, name
    if expected.numel():
        expected = expected.detach().double().cpu()
        error, size = (actual.detach().double().cpu() - expected).abs().max(), expected.abs().max()
        assert error <= tolerance * max(size, 1e-3), f"{name} is off by {error:.3g} at size {size:.3g}"


def assert_gradients_match(model, weights):
    """This rank's slices against the reference's gradients. A fused parameter is compared whole, padding included."""
    grads = {name: weight.grad for name, weight in weights.items()}
    for parameter, layout in parameter_layouts(model):
        name = layout.slices[0].name
        if not weights[name].requires_grad:
            assert parameter.grad is None, name
            continue
        expected = layout.assemble(reader(grads), torch.float64)
        if name.endswith("key_norm.bias") and expected.abs().max() < 1e-12:
            # Without rotary it shifts all of a query's scores alike. A zero has no size, so the weight's stands in.
            assert parameter.grad.abs().max() <= 1e-5 * grads[name.replace(".bias", ".weight")].abs().max(), name
        else:
            assert_matches(parameter.grad, expected, name=f"the gradient of {name}")


def sample(batch=3, length=13, seed=0):
    """Ids and labels, a mask with padding on both sides and packed documents, and a loss mask."""
    device, generator = torch.empty(0).device, torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(GPT.vocab_size, (2, batch, length), generator=generator, device="cpu").to(device)
    segments = torch.ones(batch, length, dtype=torch.long)
    segments[0, :2] = 0
    segments[1, length // 3 :] = 2
    segments[2:, -3:] = 0
    labels[1, 1] = -100
    return ids, labels, segments, (segments != 0).float()
