"""The norm of the whole model's gradient. Reading it is the one point at which a step waits for the GPU."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron.kernels.backends.base import accumulation_dtype
from megatron.parallel import launch
from megatron.parallel.group import Group

_RUN = 512  # elements


def gradient_norm(gradients: Iterable[tuple[Tensor, Tensor]], ranks: Group) -> float:
    """`gradients` pairs a parameter with this rank's part of its gradient, and `ranks` together hold all parts.

    Of a parameter that every TP rank holds, only the one marked `tensor_model_parallel` counts. The result is not
    finite if any gradient is not, a copy's included.
    """
    counted: list[Tensor] = []
    copies: list[Tensor] = []
    for parameter, gradient in gradients:
        if getattr(parameter, "tensor_model_parallel", False):
            counted.append(gradient)
        else:
            copies.append(gradient)
    squares = _sum_of_squares(counted)
    if copies:
        squares = squares + 0 * _sum_of_squares(copies)  # which is NaN unless the copies are finite
    return math.sqrt(ranks.all_reduce(squares).item())


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    device = launch.local_device()
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if device.type == "cpu":
        return torch.stack([_sum_of_squares_on_cpu(tensor) for tensor in tensors]).sum()
    # A GPU sums pairwise, so fp32 is enough there and needs no copy.
    # The operator is private, and takes many tensors in one launch. tests/test_budgets.py fails if it moves.
    norms = torch._foreach_norm(tensors, 2, dtype=torch.float32)
    return torch.stack(norms).double().square().sum()


def _sum_of_squares_on_cpu(tensor: Tensor) -> Tensor:
    """A long running sum would drift in fp32, and a copy in float64 is slow, so short runs are summed first."""
    values = tensor.reshape(-1)
    whole = len(values) - len(values) % _RUN
    runs = torch.linalg.vector_norm(values[:whole].view(-1, _RUN), dim=1, dtype=accumulation_dtype(values))
    return torch.cat([runs.double(), values[whole:].double()]).square().sum()
