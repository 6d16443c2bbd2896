"""When torch's grouped product is used, and what it cannot be trusted with. test_report.py checks the results."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import checks, grouped


def test_an_empty_groups_gradient_is_zero_even_if_torchs_kernel_leaves_it_unwritten(monkeypatch):
    product = F.grouped_mm

    def as_on_blackwell(left, right, offs):
        result = product(left, right, offs=offs)
        if result.dim() == 3:
            result[grouped.Groups(offs).counts() == 0] = torch.nan
        return result

    monkeypatch.setattr(F, "grouped_mm", as_on_blackwell)
    monkeypatch.setattr(grouped, "is_one_kernel", lambda rows, weight: True)
    assert all(check.run() <= 1 for check in checks.expert_checks("products", torch.device("cpu")))


@pytest.mark.parametrize(
    ("major", "dtype", "offset", "width", "expected"),
    [
        (9, torch.bfloat16, 8, 16, True),
        (10, torch.bfloat16, 0, 16, True),
        (8, torch.bfloat16, 0, 16, False),
        (12, torch.bfloat16, 0, 16, False),
        (9, torch.float16, 0, 16, False),
        (9, torch.bfloat16, 2, 16, False),
        (9, torch.bfloat16, 0, 12, False),
    ],
)
def test_one_kernel_needs_bf16_aligned_rows_and_hopper_or_blackwell(major, dtype, offset, width, expected):
    weight = torch.zeros(offset + 3 * 8 * width, dtype=dtype)[offset:].view(3, 8, width)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(major, 0)),
    ):
        assert grouped.is_one_kernel(weight.new_zeros(5, width), weight) == expected
