"""Triton kernels for the steps between the matrix products, and the decision whether they serve.

Each launch is an operator named `lockstep::...`, so that a profile names it and fake tensors can pass through it.
"""

from functools import cache

import torch
from torch import Tensor

from megatron.kernels.backends.triton_attention import Triton
from megatron.kernels.fused.activation import swiglu
from megatron.kernels.fused.cross_entropy import logits_to_gradient, logsumexp_and_target
from megatron.kernels.fused.norm import WIDEST_NORM, add_and_normalize, normalize
from megatron.kernels.fused.rotary import rotate
from megatron.kernels.fused.toolchain import launcher_fault

__all__ = [
    "WIDEST_NORM",
    "add_and_normalize",
    "logits_to_gradient",
    "logsumexp_and_target",
    "normalize",
    "rotate",
    "serves",
    "swiglu",
    "unavailable",
]

_TRITON = Triton()  # the attention back end knows which devices and dtypes Triton can take


@cache
def unavailable(device: torch.device) -> str | None:
    """Why the fused kernels cannot run on this device, or None if they can."""
    reason = _TRITON.unavailable(device)
    if reason is not None or device.type == "cpu":  # the interpreter builds nothing
        return reason
    return launcher_fault() if device.type == "cuda" else f"it needs a CUDA GPU, and the device is {device.type}"


def serves(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels take these tensors. They leave a compiled graph to the compiler."""
    if torch.compiler.is_compiling() or unavailable(first.device) is not None:
        return False
    tensors = [tensor for tensor in (first, *others) if tensor is not None]
    return all(tensor.device == first.device and _TRITON.refusal(tensor.dtype, None) is None for tensor in tensors)
