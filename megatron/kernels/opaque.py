"""Attention and seeded dropout as operators that a compiled graph calls without looking inside.

What changes from call to call reaches them in small CPU tensors, whose values a graph does not depend on.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.backends.base import accumulation_dtype, packed
from megatron.kernels.bound import Kernel, KernelForHeads
from megatron.kernels.dropout import Dropout, seeded

_kernels: dict[int, KernelForHeads] = {}
_numbers = itertools.count()


def new_handle(kernel_for_heads: KernelForHeads) -> Tensor:
    """A tensor that stands for these kernels for as long as it lives; autograd keeps it until backward has run."""
    number = next(_numbers)
    handle = torch.tensor(number, device="cpu")
    _kernels[number] = cache(kernel_for_heads)  # backward must get the dropout that forward got
    weakref.finalize(handle.untyped_storage(), _kernels.pop, number)
    return handle


class OpaqueKernel:
    """The `Kernel` that a handle stands for, for these query heads."""

    def __init__(self, handle: Tensor, heads: range) -> None:
        self.handle, self.first_head = handle, heads.start

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.forward(query, key, value)[0]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return attention(query, key, value, self.handle, self.first_head)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        return _attention_backward(grad, query, key, value, output, lse, self.handle, self.first_head)


class OpaqueDropout:
    """The same mask as a `Dropout` draws."""

    def __init__(self, original: Dropout) -> None:
        self.seed, self.probability = torch.tensor(original.seed, device="cpu"), original.probability

    def __call__(self, tensor: Tensor) -> Tensor:
        return dropout(tensor, self.seed, self.probability)[0]


@torch.library.custom_op("lockstep::attention", mutates_args=())
def attention(query: Tensor, key: Tensor, value: Tensor, handle: Tensor, first_head: int) -> tuple[Tensor, Tensor]:
    output, lse = _kernel(handle, first_head, query).forward(query, key, value)
    return packed(output), packed(lse)


@attention.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=accumulation_dtype(query))


@torch.library.custom_op("lockstep::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    handle: Tensor,
    first_head: int,
) -> list[Tensor]:
    grads = _kernel(handle, first_head, query).backward(grad, query, key, value, output, lse)
    return [packed(part.to(query.dtype)) for part in grads]


@_attention_backward.register_fake
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def _kernel(handle: Tensor, first_head: int, query: Tensor) -> Kernel:
    return _kernels[int(handle)](range(first_head, first_head + query.size(2)))


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, handle, ctx.first_head = inputs
    ctx.save_for_backward(*tensors, *output, handle)


def _differentiate_attention(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(grad, *ctx.saved_tensors, ctx.first_head), None, None


attention.register_autograd(_differentiate_attention, setup_context=_save_attention)


@torch.library.custom_op("lockstep::dropout", mutates_args=())
def dropout(tensor: Tensor, seed: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """What `Dropout(probability, seed)` gives, and which elements it kept."""
    with seeded(int(seed), tensor.device):
        output, kept = torch.native_dropout(tensor.contiguous(), probability, True)
    return output, kept.bool()


@dropout.register_fake
def _(tensor: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return tensor.new_empty(tensor.shape), tensor.new_empty(tensor.shape, dtype=torch.bool)


def _save_dropout(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.scale = 1 / (1 - inputs[2])
    ctx.save_for_backward(output[1])


def _differentiate_dropout(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return grad * ctx.saved_tensors[0] * ctx.scale, None, None


dropout.register_autograd(_differentiate_dropout, setup_context=_save_dropout)
