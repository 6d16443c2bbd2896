"""What the launches of all fused kernels share."""

from typing import Any

import torch
from torch import Tensor

TILE = 4096  # elements that a program holds at a time, unless a norm's single row is longer
_ELEMENTS_PER_WARP = 512
_MOST_WARPS = 16


def launch(name: str, programs: int, like: Tensor, *arguments: Any, tile: int, **constants: int) -> None:
    """Runs a kernel of `triton_kernels` on the device of `like`, with enough warps for `tile` elements."""
    from megatron.kernels.fused import triton_kernels  # only now, since Triton may be missing

    if programs == 0:
        return
    warps = min(max(tile // _ELEMENTS_PER_WARP, 1), _MOST_WARPS)
    with torch.cuda.device_of(like):
        getattr(triton_kernels, name)[(programs,)](*arguments, **constants, num_warps=warps, enable_fp_fusion=True)


def with_strides(tensor: Tensor) -> tuple[Any, ...]:
    """A kernel's `View`. The stride of a dimension of size 1 is arbitrary, and would cause needless compiling."""
    outer = [tensor.stride(dim) if tensor.size(dim) > 1 else 0 for dim in range(tensor.dim() - 1)]
    return tensor, *outer, tensor.stride(-1) if tensor.size(-1) > 1 else 1


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width], which is a view wherever the strides allow one."""
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.size(-1))


def power_of_two(size: int) -> int:
    """The smallest one that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block
