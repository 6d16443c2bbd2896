"""Tools that follow torch's operators do not see the C++ ops, and so get torch's."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.models import GPT, LLAMA, assert_matches, build


@pytest.mark.parametrize("config", [GPT, LLAMA], ids=["gpt", "llama"])
@torch.no_grad()
def test_a_layer_that_make_fx_has_traced_computes_the_same_for_another_input(config):
    layer = build(config).encoder.layers[0]
    first, second = torch.randn(2, 16, 2, config.hidden_size)
    traced = make_fx(lambda hidden: layer(hidden)[0])(first)
    assert_matches(traced(second), layer(second)[0])


def test_torch_func_differentiates_a_layernorm():
    norm, hidden = build(GPT).encoder.final_layernorm, torch.randn(5, 2, GPT.hidden_size, requires_grad=True)
    norm(hidden).sin().sum().backward()
    assert_matches(torch.func.grad(lambda values: norm(values).sin().sum())(hidden.detach()), hidden.grad)
