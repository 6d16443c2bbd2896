"""The attention primitive, bound to one layer's mask and settings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron.kernels import attention, attention_backward, attention_forward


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
