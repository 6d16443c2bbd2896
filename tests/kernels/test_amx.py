"""fp32 products on Intel's matrix unit, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import amx, native
from megatron.kernels import linear as products
from megatron.kernels.loss import Vocabulary, weighted_loss
from tests.kernels.test_attention import strided
from tests.kernels.test_linear import LAYOUTS, assert_same_both_ways
from tests.models import assert_matches

pytestmark = pytest.mark.skipif(not amx.takes(torch.ones(1)), reason="the processor has no AMX, or ops/ is not built")


def test_any_size_stride_and_number_of_threads_gives_float64s_product(monkeypatch):
    rng = random.Random(0)
    for _ in range(60):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=rng.randint(1, 3): threads)  # noqa: B008
        rows, columns, depth = (rng.choice([1, 16, 32, rng.randint(2, 100), rng.randint(250, 600)]) for _ in range(3))
        left, right, bias = strided(rng, (rows, depth)), strided(rng, (columns, depth)), strided(rng, (columns,))
        exact, frame = left.double() @ right.double().T, torch.full((rows + 1, columns + 3), torch.nan)
        output = frame[:rows, :columns]
        assert_matches(amx.product_into(output, left, right), exact)
        assert_matches(amx.product_into(output, left, right, accumulates=True), 2 * exact)
        assert_matches(amx.product_into(output, left, right, bias), exact + bias)
        assert frame.isnan().sum() == frame.numel() - output.numel()


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_it_errs_no_more_than_torchs_fp32_product(draw, size):
    left, right = size * draw(2, 128, 1024)
    exact = left.double() @ right.double().T
    ours, theirs = products.linear(left, right), left @ right.T
    assert (ours - exact).square().mean() <= (theirs - exact).square().mean()


def test_all_24_bits_of_either_operand_count():
    numbers, identity = torch.randn(64, 64), torch.eye(64)
    assert torch.equal(products.linear(numbers, identity), numbers)
    assert torch.equal(products.linear(identity, numbers), numbers.T)


@pytest.mark.parametrize("overflow", [torch.inf, -torch.inf, torch.nan])
def test_a_number_that_is_not_finite_spoils_its_own_row_alone(overflow):
    left, right = torch.randn(2, 70, 70)
    left[33, 69] = overflow
    is_finite = products.linear(left, right).isfinite()
    assert not is_finite[33].any()
    assert is_finite.sum() == 69 * 70


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_linear_layer_has_float64s_gradients(layout):
    tensors = layout(23, 3, 67), layout(130, 67), layout(130)
    assert_same_both_ways(products.linear, F.linear, *(tensor.requires_grad_() for tensor in tensors))


def test_a_compiled_graph_calls_the_same_product():
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((23, 3, 67), (130, 67), (130,))]
    compiled = torch.compile(products.linear, fullgraph=True, backend="aot_eager")
    assert_same_both_ways(compiled, F.linear, *tensors)
    assert torch.equal(compiled(*tensors), products.linear(*tensors))


def test_the_loss_has_float64s_gradients():
    labels, factors = torch.randint(130, (70,)), torch.rand(70)
    assert_same_both_ways(
        lambda hidden, weight: weighted_loss(hidden, weight, labels, factors, Vocabulary(range(130))),
        lambda hidden, weight: F.cross_entropy(hidden @ weight.T, labels, reduction="none") @ factors.double(),
        torch.randn(70, 65, requires_grad=True),
        torch.randn(130, 65, requires_grad=True),
    )


def test_a_limit_on_torchs_instructions_turns_it_off(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
    monkeypatch.setattr(native, "instruction_set", native._best_instruction_set())
    left, right = torch.randn(2, 70, 70)
    assert torch.equal(products.linear(left, right), F.linear(left, right))


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match=r"\[70, 65\].*\[66, 64\]"):
        products.linear(torch.randn(70, 65), torch.randn(66, 64))
