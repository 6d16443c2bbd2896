"""Grouped matrix products: rows lie sorted by group, and each group has a matrix of its own."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels import usage
from megatron.kernels.linear import ragged_linear_into
from megatron.kernels.transfer import to_device

Activation = Callable[[Tensor], Tensor]


class Groups:
    """Where each group's rows end. Groups may be empty."""

    def __init__(self, ends: Tensor) -> None:
        self.ends = ends  # int32, on the rows' device

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], device: torch.device) -> "Groups":
        ends = torch.tensor(lengths, device="cpu").cumsum(0, dtype=torch.int32)
        groups = cls(to_device(ends, device))
        groups.lengths = list(lengths)
        return groups

    def counts(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    @cached_property
    def lengths(self) -> list[int]:
        """Reading them makes the host wait for a GPU."""
        return self.counts().tolist()

    def members(self, rows: int) -> Tensor:
        """Each row's group."""
        places = torch.arange(rows, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, places, right=True)

    def split(self, first: Tensor, second: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The number of each group that has rows, and its rows of both tensors."""
        for group, (one, other) in enumerate(zip(first.split(self.lengths), second.split(self.lengths), strict=True)):
            if len(one):
                yield group, one, other


def grouped_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, activation: Activation | None = None
) -> Tensor:
    """`linear` for each group, with a weight of [groups, outputs, inputs] and a bias of [groups, outputs].

    `activation` is applied to the rows first. Its result is computed again in backward, and so takes no memory.
    """
    return _GroupedLinear.apply(rows, weight, bias, groups, activation)


def is_one_kernel(rows: Tensor, weight: Tensor) -> bool:
    """Whether torch has a kernel for all groups at once. Elsewhere it would loop, and read the lengths each time."""
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows) and len(weight) < 1024):
        return False
    # Each row must start at a multiple of 16 bytes, which a weight in one of ZeRO's flat buffers may not.
    is_aligned = all(size % 8 == 0 for size in (*weight.shape[1:], weight.storage_offset()))
    return is_aligned and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups, activation: Activation | None
    ) -> Tensor:
        needs_rows, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(rows if needs_weight or (activation and needs_rows) else None, weight)
        ctx.groups, ctx.activation = groups, activation
        usage.record("experts", "grouped" if is_one_kernel(rows, weight) else "loop")
        inputs = activation(rows) if activation else rows
        return _product(inputs, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype), groups)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), groups, activation = ctx.saved_tensors, ctx.groups, ctx.activation
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad, inputs = grad.contiguous(), rows
        if activation and rows is not None:
            with torch.enable_grad():
                rows = rows.detach().requires_grad_()
                inputs = activation(rows)
        grad_weight = _weight_gradient(grad, inputs, weight, groups) if needs_weight else None
        grad_rows = _product(grad, weight.to(grad.dtype).mT, None, groups) if needs_rows else None
        if activation and grad_rows is not None:
            (grad_rows,) = torch.autograd.grad(inputs, rows, grad_rows)
        return grad_rows, grad_weight, _sums(grad, groups) if needs_bias else None, None, None


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None, groups: Groups) -> Tensor:
    if is_one_kernel(rows, weight):
        output = F.grouped_mm(rows, weight.mT, offs=groups.ends)
        return output if bias is None else output.add_(bias[groups.members(len(rows))])
    output = rows.new_empty(len(rows), weight.size(1))
    for group, own_rows, own_output in groups.split(rows, output):
        ragged_linear_into(own_output, own_rows, weight[group], None if bias is None else bias[group])
    return output


def _weight_gradient(grad: Tensor, rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    if is_one_kernel(rows, weight):
        result = F.grouped_mm(grad.T, rows, offs=groups.ends)
        if not _clears_empty_groups(rows.device):
            result.masked_fill_((groups.counts() == 0)[:, None, None], 0)
        return result
    result = grad.new_empty(weight.shape)
    for group, length in enumerate(groups.lengths):
        if not length:
            result[group] = 0
    for group, own_grad, own_rows in groups.split(grad, rows):
        ragged_linear_into(result[group], own_grad.T, own_rows.T)
    return result


def _clears_empty_groups(device: torch.device) -> bool:
    """On Blackwell, torch's kernel can leave other numbers in the place of an empty sum (pytorch issue 172439)."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _sums(rows: Tensor, groups: Groups) -> Tensor:
    """Of each group's rows. As a product they are made in fp32 and in a fixed order, and need no lengths."""
    is_member = groups.members(len(rows)) == torch.arange(len(groups.ends), device=rows.device)[:, None]
    return is_member.to(rows.dtype) @ rows
