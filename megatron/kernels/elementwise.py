"""The steps between a layer's matrix products: the activation, the norms and rotary positions.

The Triton kernels of `fused` and the C++ ones of `cpp_elementwise` serve where they can. Elsewhere torch's operators
do, with the derivatives written out, since autograd's own would keep more tensors and pass over memory about twice as
often. A compiler does better with the plain formulas, which it can fuse with their neighbours.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels import cpp_elementwise, fused, usage
from megatron.kernels.backends.base import accumulation_dtype


def geglu(features: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate) x up, where the last dimension holds the gate and then up."""
    gate, up = features.chunk(2, dim=-1)
    return F.gelu(gate, approximate=approximate) * up


def swiglu(features: Tensor, fused_kernels: bool = True) -> Tensor:
    """silu(gate) x up, where the last dimension holds the gate and then up."""
    if torch.compiler.is_compiling():
        gate, up = features.chunk(2, dim=-1)
        return F.silu(gate) * up
    if fused_kernels and fused.serves(features) and features.size(-1) % 2 == 0:
        usage.record("swiglu", "triton")
        return fused.swiglu(features)
    if fused_kernels and cpp_elementwise.serves(features) and features.size(-1) % 2 == 0:
        usage.record("swiglu", "cpp")
        return cpp_elementwise.swiglu(features)
    usage.record("swiglu", "torch")
    return _SwiGLU.apply(features)


def normalize(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, fused_kernels: bool = True
) -> Tensor:
    """LayerNorm, or RMSNorm if there is no bias."""
    if fused_kernels and _suits_fused_norm(hidden, None, weight, bias):
        usage.record("norm", "triton")
        return fused.normalize(hidden, weight, bias, epsilon)
    if fused_kernels and _suits_cpp_norm(hidden, None, weight, bias):
        usage.record("norm", "cpp")
        return cpp_elementwise.normalize(hidden, weight, bias, epsilon)
    if not torch.compiler.is_compiling():
        usage.record("norm", "torch")
    if bias is None:
        return rms_norm(hidden, weight, epsilon)
    return F.layer_norm(hidden, weight.shape, weight, bias, epsilon)


def zero_centred_gain(weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `normalize` multiplies by, for a norm whose weight starts at zero."""
    # In half precision, 1 + weight would round a small weight away. torch's LayerNorm takes only one precision.
    return 1 + (weight.to(accumulation_dtype(weight)) if bias is None else weight)


def add_and_normalize(
    hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The residual stream, which is `hidden` plus the update if there is one, and its norm."""
    if _suits_fused_norm(hidden, update, weight, bias):
        usage.record("norm", "triton")
        return fused.add_and_normalize(hidden, update, weight, bias, epsilon)
    if _suits_cpp_norm(hidden, update, weight, bias):
        usage.record("norm", "cpp")
        return cpp_elementwise.add_and_normalize(hidden, update, weight, bias, epsilon)
    stream = hidden if update is None else hidden + update
    return stream, normalize(stream, weight, bias, epsilon)


def has_fused_norm(hidden: Tensor) -> bool:
    """Whether `add_and_normalize` may be one kernel for this tensor."""
    return fused.serves(hidden) or cpp_elementwise.serves(hidden)


def _suits_fused_norm(hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None) -> bool:
    is_served = fused.serves(hidden, update, weight, bias) and hidden.size(-1) <= fused.WIDEST_NORM
    return is_served and _norm_shapes_match(hidden, update, weight, bias)


def _suits_cpp_norm(hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None) -> bool:
    return cpp_elementwise.serves(hidden, update, weight, bias) and _norm_shapes_match(hidden, update, weight, bias)


def _norm_shapes_match(hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None) -> bool:
    """Shapes that do not match go to torch, which broadcasts or complains where a kernel would read out of bounds."""
    return (
        weight.shape == hidden.shape[-1:]
        and (bias is None or bias.shape == weight.shape)
        and (update is None or update.shape == hidden.shape)
    )


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if torch.compiler.is_compiling():
        wide = hidden.to(accumulation_dtype(hidden))
        return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight).to(hidden.dtype)
    if hidden.is_cuda and hidden.dtype == weight.dtype:  # torch has a fused kernel for this case alone
        return F.rms_norm(hidden, weight.shape, weight, epsilon)
    return _RMSNorm.apply(hidden.contiguous(), weight, epsilon)


def rotate_both(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, fused_kernels: bool = True
) -> tuple[Tensor, Tensor]:
    """`rotate` for queries and keys of [s, b, heads, d], with tables of [s, b or 1, 1, n]."""
    if fused_kernels and fused.serves(query, key, cos, sin) and 2 * cos.size(-1) <= query.size(-1):
        usage.record("rotary", "triton")
        return fused.rotate(query, key, cos, sin)
    fits = 2 * cos.size(-1) <= query.size(-1) and cos.shape == sin.shape and cos.dtype == torch.float32
    if fused_kernels and cpp_elementwise.serves(query, key) and cpp_elementwise.serves(cos, sin) and fits:
        usage.record("rotary", "cpp")
        return cpp_elementwise.rotate(query, cos, sin), cpp_elementwise.rotate(key, cos, sin)
    if not torch.compiler.is_compiling():
        usage.record("rotary", "torch")
    return rotate(query, cos, sin), rotate(key, cos, sin)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channel i with channel i + n, where n is the last size of `cos`. Channels from 2n on stay."""
    if torch.compiler.is_compiling():
        half = cos.size(-1)
        first, second, still = heads.split([half, half, heads.size(-1) - 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, still], dim=-1).to(heads.dtype)
    return _Rotate.apply(heads, cos, sin)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        gate, up = features.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (features,) = ctx.saved_tensors
        result = torch.empty_like(features)
        (gate, up), (grad_gate, grad_up) = features.chunk(2, dim=-1), result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
        torch.ops.aten.silu.out(gate, out=grad_up).mul_(grad)
        return result


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=accumulation_dtype(hidden))
        factor = length.square_().div_(hidden.size(-1)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, factor)
        return (hidden * factor).mul_(weight).to(hidden.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, factor = ctx.saved_tensors
        weight, normed = weight.to(factor.dtype), hidden * factor
        product = grad * normed
        grad_weight = product.flatten(0, -2).sum(0)
        along = product.mul_(weight).mean(-1, keepdim=True)
        grad_hidden = torch.mul(grad, weight, out=product).addcmul_(normed, along, value=-1).mul_(factor)
        return grad_hidden, grad_weight, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        half = cos.size(-1)
        sizes = [half, half, heads.size(-1) - 2 * half]
        result = heads.new_empty(heads.shape, dtype=accumulation_dtype(heads))
        (first, second, still), targets = heads.split(sizes, dim=-1), result.split(sizes, dim=-1)
        torch.mul(first, cos, out=targets[0]).addcmul_(second, sin, value=-1)
        torch.mul(second, cos, out=targets[1]).addcmul_(first, sin)
        targets[2].copy_(still)
        return result.to(heads.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return rotate(grad, cos, -sin), None, None
