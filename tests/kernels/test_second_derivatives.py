"""The CPU's norms can be differentiated twice, as torch's LayerNorm can."""

import pytest
import torch

from megatron.kernels import elementwise, native
from tests.kernels.fused_checks import plain_norm
from tests.models import assert_matches

pytestmark = pytest.mark.skipif(not native.ops, reason="ops/ is not built")


def ours(hidden, update, weight, bias=None):
    stream, first = elementwise.add_and_normalize(hidden, None, weight, bias, 0.01)
    return first, *elementwise.add_and_normalize(stream, update, weight, bias, 0.01)


def plain(hidden, update, *parameters):
    return plain_norm(hidden, *parameters), hidden + update, plain_norm(hidden + update, *parameters)


def derivatives(function, tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    first = torch.autograd.grad(sum(output.sin().sum() for output in function(*leaves)), leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_penalty_on_a_norms_gradients_has_the_right_gradients(has_bias):
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 2, 33)] * 2 + [(33,)] * (1 + has_bias)
    tensors = [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
    expected = derivatives(plain, [tensor.double() for tensor in tensors])
    for found, right in zip(derivatives(ours, tensors), expected, strict=True):
        assert_matches(found, right)
