"""fp32 products on Intel's matrix unit, against float64. test_linear.py has their gradients."""

import random

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import amx, native
from megatron.kernels import linear as products
from tests.kernels.test_attention import strided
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


def test_a_limit_on_torchs_instructions_turns_it_off(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
    monkeypatch.setattr(native, "instruction_set", native._best_instruction_set())
    left, right = torch.randn(2, 70, 70)
    assert torch.equal(products.linear(left, right), F.linear(left, right))


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match=r"\[70, 65\].*\[66, 64\]"):
        products.linear(torch.randn(70, 65), torch.randn(66, 64))
