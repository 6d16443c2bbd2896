"""Matrix products by the fastest way for the processor: one of torch's two libraries, or our own kernel.

torch gives fp32 products to MKL, which on AMD's processors with AVX-512 runs at half of oneDNN's speed. Without
instructions for bf16 or fp16, its products in those types are several times slower than in fp32.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels import amx, native

_SMALLEST_SIDE = 64  # below this, oneDNN's preparations cost more than it saves
_FEWEST_ROWS = 8  # for fewer, the time goes to reading the weight and not to arithmetic
_MOST_OWN_INPUTS = 2**20  # elements; our own product passes them through the cache again and again
_WIDENED_AT_ONCE = 2**21  # elements of a weight


def _is_mkl_slow() -> bool:
    processors = Path("/proc/cpuinfo")
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    if not processors.exists():
        return False
    with processors.open() as text:
        return "AuthenticAMD" in text.read(256)


def _emulated_dtypes() -> set[torch.dtype]:
    processor = torch.cpu.get_capabilities()
    if processor.get("architecture") != "x86_64":
        return set()
    instructions = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}
    is_limited = "half precision" not in native.allowed_instructions()
    return {dtype for dtype, name in instructions.items() if is_limited or not processor.get(name)}


PREFERS_ONEDNN = _is_mkl_slow()
EMULATED_DTYPES = _emulated_dtypes()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `F.linear` gives."""
    if library := choose_library(inputs, weight):
        return _Linear.apply(inputs, weight, bias, library)
    if torch.compiler.is_compiling():
        return torch.ops.aten.linear(inputs, weight, bias)  # ZeRO-3 replaces F.linear with code that cannot be traced
    if weight.dtype in EMULATED_DTYPES and _is_plain_cpu_product(inputs, weight, bias):
        is_ours = native.reads(weight, bias) and inputs.numel() <= _MOST_OWN_INPUTS
        return (_own_product if is_ours else _widened_product)(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def linear_into(output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Writes `linear`'s result into a contiguous tensor. Neither autograd nor autocast takes part."""
    if not output.numel():
        return
    library = choose_library(inputs, weight)
    if library == "onednn":
        output.copy_(_product(inputs, weight, bias, library))  # oneDNN cannot be told where to write
    elif library == "amx":
        amx.product_into(output.flatten(0, -2), inputs.flatten(0, -2), weight, bias)
    elif bias is None:
        torch.mm(inputs.flatten(0, -2), weight.T, out=output.flatten(0, -2))
    else:
        torch.addmm(bias, inputs.flatten(0, -2), weight.T, out=output.flatten(0, -2))


def ragged_linear_into(output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """`linear_into` for matrices whose shapes seldom repeat. oneDNN spends milliseconds compiling for each new one."""
    is_large = len(inputs) >= _FEWEST_ROWS and len(weight) >= _SMALLEST_SIDE
    if PREFERS_ONEDNN and is_large and _has_own_fp32_product(inputs, weight):
        amx.product_into(output, inputs, weight, bias)
    else:
        linear_into(output, inputs, weight, bias)


def _has_own_fp32_product(*tensors: Tensor) -> bool:
    if not all(native.takes_on_cpu(tensor) and tensor.dtype == torch.float32 for tensor in tensors):
        return False
    return native.ops.instruction_sets()[native.instruction_set] in ("amx", "avx512")


def batched_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`linear` for [blocks, rows, features] with gaps between the blocks, which `F.linear` may first copy together."""
    if library := choose_library(inputs, weight):
        return _Linear.apply(inputs, weight, None, library)
    return torch.bmm(inputs, weight.T.expand(len(inputs), -1, -1))


def choose_library(inputs: Tensor, weight: Tensor) -> str | None:
    """Either "onednn" or "amx", or None for a product that torch's default serves best."""
    if not (PREFERS_ONEDNN or amx.takes(inputs, weight)) or not _is_large_fp32_product(inputs, weight):
        return None
    return "onednn" if PREFERS_ONEDNN else "amx"


def _is_large_fp32_product(inputs: Tensor, weight: Tensor) -> bool:
    return (
        inputs.device.type == "cpu"
        and inputs.dtype == weight.dtype == torch.float32
        and min(weight.shape) >= _SMALLEST_SIDE
        and inputs.numel() >= _SMALLEST_SIDE * weight.size(1)
        and not torch.is_autocast_enabled("cpu")
    )


def _is_plain_cpu_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether it has many rows and tensors that fit together, and neither autograd nor autocast takes part."""
    tensors = [tensor for tensor in (inputs, weight, bias) if tensor is not None]
    if torch.is_autocast_enabled("cpu") or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return False
    if not all(native.is_in_host_memory(each) and each.dtype == weight.dtype for each in tensors):
        return False
    fits = inputs.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and min(weight.shape) >= _SMALLEST_SIDE and inputs.shape[:-1].numel() >= _FEWEST_ROWS


def _own_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By ops/cpu/widened_product.h, which widens the weight as it reads it."""
    rows, output = inputs.flatten(0, -2).float(), inputs.new_empty(*inputs.shape[:-1], len(weight))
    tensors = {"input": native.with_unit_stride(rows), "weight": weight, "bias": bias, "output": output.flatten(0, -2)}
    sizes = {"rows": len(rows), "inputs": weight.size(1), "outputs": len(weight)}
    native.Call("WidenedProduct", weight, **sizes, **tensors).on_cpu()
    return output


def _widened_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By torch in fp32, with one block of the weight at a time in that precision. The result is rounded once."""
    wide_inputs, output = inputs.float(), inputs.new_empty(*inputs.shape[:-1], len(weight))
    height = max(_SMALLEST_SIDE, _WIDENED_AT_ONCE // weight.size(1))
    for start in range(0, len(weight), height):
        block = slice(start, start + height)
        output[..., block] = linear(wide_inputs, weight[block].float(), None if bias is None else bias[block].float())
    return output


@torch.library.custom_op("lockstep::cpu_linear", mutates_args=())
def _opaque_product(inputs: Tensor, weight: Tensor, bias: Tensor | None, library: str) -> Tensor:
    return _product(inputs, weight, bias, library)


@_opaque_product.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor | None, library: str) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], len(weight))


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, library: str) -> Tensor:
    if library == "amx":
        output = inputs.new_empty(*inputs.shape[:-1], len(weight))
        amx.product_into(output.flatten(0, -2), inputs.flatten(0, -2), weight, bias)
        return output
    # The operator is private; tests/kernels/test_linear.py fails if it moves. It is fast on a weight that is dense in
    # either order, and ignores the stride of a bias.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, library: str) -> Tensor:
        needs_inputs, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(inputs if needs_weight else None, weight if needs_inputs else None)
        return (_opaque_product if torch.compiler.is_compiling() else _product)(inputs, weight, bias, library)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.size(-1))
        return (
            None if weight is None else linear(grad, weight.T),
            None if inputs is None else weight_gradient(rows, inputs.reshape(-1, inputs.size(-1))),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


def weight_gradient(grad: Tensor, inputs: Tensor) -> Tensor:
    """`grad.T @ inputs`. oneDNN needs its first operand transposed in memory, so that is the narrower of the two."""
    if grad.size(1) <= inputs.size(1) or choose_library(grad.T, inputs.T) == "amx":
        return linear(grad.T, inputs.T)
    return linear(inputs.T, grad.T).T


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor) -> Tensor:
    """Adds `grad.T @ inputs` to a contiguous `total`, within the product where that is possible."""
    library = choose_library(grad.T, inputs.T)
    if grad.dtype != total.dtype or library == "onednn":
        return total.add_(weight_gradient(grad, inputs))
    if library == "amx" and not torch.compiler.is_compiling():
        return amx.product_into(total, grad.T, inputs.T, accumulates=True)
    return total.addmm_(grad.T, inputs)
