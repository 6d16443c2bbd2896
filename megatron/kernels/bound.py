"""An attention kernel as a value: the primitive with one layer's mask and settings, or something in its place."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Kernel(Protocol):
    """One attention call. Nothing else may hold what the two directions return: a compiled graph reuses that memory."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The output, for autograd."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """The output and the logsumexp."""

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of q, k and v."""


KernelForHeads = Callable[[range], Kernel]  # given query heads, numbered as in the whole model


def run_with_autograd(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """A kernel's `__call__`, made from its two directions."""
    return _Attention.apply(kernel, query, key, value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, lse = kernel.forward(query, key, value)
        # The output projection needs it this way and keeps it too, so one copy serves both.
        output = output.contiguous()
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.kernel = kernel
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernel.backward(grad, *ctx.saved_tensors)
