import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megatron
from megatron.errors import UsageError
from megatron.inference import TransformerPolicy
from tests.inference.models import DEVICE, make
from tests.models import assert_matches
from tests.ranks import on_ranks

HIDDEN, HEADS = 128, 4


class Layer(nn.Module):
    def __init__(self, activation=F.gelu, interleaved=False, scale=32**-0.5, gated=False):
        super().__init__()
        self.first, self.second = nn.LayerNorm(HIDDEN, eps=0.01), nn.LayerNorm(HIDDEN, eps=0.01)
        self.qkv, self.dense = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.up, self.down = nn.Linear(HIDDEN, 100 * (1 + gated)), nn.Linear(100, HIDDEN)
        self.activation, self.interleaved, self.scale = activation, interleaved, scale
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.15 if parameter.dim() == 2 else 0.5)

    def forward(self, x, attention_mask=None, layer_past=None, get_present=False):
        fused = self.qkv(self.first(x))
        fused = (
            fused.unflatten(2, (HEADS, 3, -1)).transpose(2, 3)
            if self.interleaved
            else fused.unflatten(2, (3, HEADS, -1))
        )
        query, key, value = fused.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT * self.scale + (0 if attention_mask is None else attention_mask)
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        x = x + self.dense((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        x = x + self.down(self.activation(self.up(self.second(x))))
        return (x, (key, value)) if get_present else x


class Stack(nn.Module):
    """One of its two layers is listed twice."""

    def __init__(self, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        shared = Layer(**options)
        self.layers = nn.ModuleList([shared, Layer(**options), shared])
        self.to(DEVICE)

    def forward(self, x, pasts=(None,) * 3, **options):
        presents = []
        for layer, past in zip(self.layers, pasts, strict=True):
            x, present = layer(x, layer_past=past, get_present=True, **options)
            presents.append(present)
        return x, presents


class Policy(TransformerPolicy):
    settings = ()

    def __init__(self, layer, inference=True):
        super().__init__(inference, **dict(self.settings))
        self.layer = layer

    def get_hidden_heads(self):
        return HIDDEN, HEADS, 0.01, -1

    def attention(self, enable_training=False):
        return self.layer.qkv.weight, self.layer.qkv.bias, self.layer.dense.weight, None

    def mlp(self, enable_training=False):
        return self.layer.up.weight, self.layer.up.bias, self.layer.down.weight, self.layer.down.bias

    def layernorm(self):
        return self.layer.second.weight, self.layer.second.bias, self.layer.first.weight, self.layer.first.bias


class OldPolicy(Policy):
    """DeepSpeed 0.8's form, with transposed weights, unscaled scores and interleaved heads."""

    def get_hidden_heads(self):
        return HIDDEN, HEADS

    def attention(self):
        return False, self.layer.qkv.weight.T, self.layer.qkv.bias, self.layer.dense.weight.T, None, False, True

    def mlp(self):
        return True, *super().mlp()

    layerNorm, layernorm = Policy.layernorm, None


def with_settings(**settings):
    return type("Policy", (Policy,), {"settings": tuple(settings.items())})


CASES = {
    "plain": (Policy, {}),
    "0.8": ((OldPolicy,), {"interleaved": True, "scale": 1, "activation": nn.GELU("tanh")}),
    "relu": (with_settings(mlp_act_func_type=2, use_mup=True), {"activation": F.relu, "scale": 1 / 32}),
    "gated": (
        with_settings(mlp_act_func_type="GATED_SILU"),
        {"gated": True, "activation": lambda x: x[..., :100] * F.silu(x[..., 100:])},
    ),
}


@torch.no_grad()
def decodes_with_the_true_cache(case, tp=1):
    policy, options = CASES[case]
    peer = Stack(**options)
    model = megatron.init_inference(copy.deepcopy(peer), injection_policy={Layer: policy}, mp_size=tp)
    x = torch.randn(2, 103, HIDDEN).to(DEVICE)
    expected, true = peer.double()(x.double())
    tolerance = 1e-5 if case != "0.8" else 1e-4  # unscaled scores are about 50
    output, pasts = model(x[:, :100])
    assert_matches(output, expected[:, :100], tolerance)
    for token in range(100, 103):
        plain = [torch.stack(past) for past in pasts] if token == 101 else pasts
        output, pasts = model(x[:, token : token + 1], plain)
        assert_matches(output, expected[:, token : token + 1], tolerance)
    rank = torch.distributed.get_rank() if tp > 1 else 0
    for past, pair in zip(pasts, true, strict=True):
        assert_matches(torch.stack(past), torch.stack(pair).chunk(tp, dim=2)[rank], tolerance)
    assert model.replaced_layers == 2
    assert model.module.layers[0] is model.module.layers[2]


@pytest.mark.parametrize("case", CASES)
def test_a_users_layer_returns_the_true_keys_and_values(case):
    decodes_with_the_true_cache(case)


def test_a_users_layer_is_split_over_ranks():
    on_ranks(2, decodes_with_the_true_cache, "0.8", 2)


@pytest.mark.parametrize("assign", [False, True])
def test_a_later_load_state_dict_takes_effect(assign):
    model, other = megatron.init_inference(Stack(), injection_policy={Layer: Policy}), Stack(seed=1)
    x = torch.randn(2, 5, HIDDEN).to(DEVICE)
    model(x)
    assert list(model.module.state_dict()) == list(other.state_dict())
    model.module.load_state_dict(other.state_dict(), assign=assign)
    assert_matches(model(x)[0], other(x)[0])
    assert_matches(copy.deepcopy(model).double().float()(x)[0], other(x)[0])


def test_a_padding_mask_keeps_causality():
    peer = Stack()
    model = megatron.init_inference(copy.deepcopy(peer), injection_policy={Layer: Policy})
    x, real = torch.randn(2, 6, HIDDEN).to(DEVICE), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6], device=DEVICE)
    added = (1.0 - real[:, None, None]) * -1e9
    for mask in (real, added, real.bool()[:, None, None]):
        assert_matches(model(x, attention_mask=mask)[0][:, 2:], peer(x, attention_mask=added)[0][:, 2:])


def test_a_layer_returns_what_its_own_forward_did_or_else_deepspeeds_pair():
    class Holder(Layer):
        forward = nn.Module.forward

    x = torch.randn(2, 5, HIDDEN).to(DEVICE)
    peer = Layer().to(DEVICE)
    assert_matches(megatron.init_inference(copy.deepcopy(peer), injection_policy={Layer: Policy})(x), peer(x))
    output, nothing = megatron.init_inference(Holder(), injection_policy={Layer: Policy})(x)
    assert (output.shape, nothing) == (x.shape, None)


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({nn.Conv1d: Policy}, "no Conv1d"),
        ({Layer: ("dense", "down")}, "TransformerPolicy class"),
        ({Layer: with_settings(pre_attn_norm=False)}, "pre_attn_norm"),
        ({Layer: with_settings(linear_layer=False)}, "QKV weight of shape"),
        ({Layer: with_settings(norm_type="RMSNorm")}, "bias for RMSNorm"),
        (None, "injection_policy"),
    ],
)
def test_a_wrong_policy_is_refused_and_changes_nothing(policies, message):
    model = Stack()
    with pytest.raises(UsageError, match=message):
        megatron.init_inference(model, injection_policy=policies)
    assert all(type(layer) is Layer for layer in model.layers)


def test_a_load_state_dict_in_inference_mode_takes_effect():
    other, x = Stack(seed=1), torch.randn(2, 5, HIDDEN).to(DEVICE)
    with torch.inference_mode():
        model = megatron.init_inference(Stack(), injection_policy={Layer: Policy})
        model.load_state_dict(other.state_dict())
        assert_matches(model(x)[0], other(x)[0])


def test_a_policy_that_describes_another_layer_draws_a_warning(recwarn):
    megatron.init_inference(Stack(), injection_policy={Layer: Policy})
    assert not [each for each in recwarn if "differs" in str(each.message)]
    with pytest.warns(UserWarning, match="differs from Layer.forward"):
        megatron.init_inference(Stack(activation=F.relu), injection_policy={Layer: Policy})


def test_a_users_layer_beside_a_known_family_is_injected_too():
    model = nn.ModuleDict({"lm": make(), "mine": Layer()})
    engine = megatron.init_inference(model, injection_policy={Layer: Policy}, quant={"enabled": False})
    assert engine.replaced_layers == 1 + model["lm"].config.num_hidden_layers
    assert type(model["mine"]) is not Layer
