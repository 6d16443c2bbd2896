"""An attention kernel as a value: the primitive with one layer's mask and settings, or something in its place."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from megatron.kernels.attention import attention, attention_backward, attention_forward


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


class BoundAttention:
    """A `Kernel` over all the keys at once. `options` are the primitive's."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attention(query, key, value, **self.options)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return attention_forward(query, key, value, **self.options)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        return attention_backward(grad, query, key, value, output, lse, **self.options)
