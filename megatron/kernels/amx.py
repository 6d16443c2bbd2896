"""fp32 matrix products on the matrix unit of Intel's processors since Sapphire Rapids; see ops/cpu/tile_products.h.

`product_into` also runs with AVX-512 alone; see ops/cpu/vector_matmul.h.
"""

import torch
from torch import Tensor

from megatron.kernels import native

_HAS_UNIT = native.ops is not None and native.ops.instruction_sets()[0] == "amx"


def takes(*tensors: Tensor) -> bool:
    return _HAS_UNIT and native.instruction_set == 0 and all(native.takes_on_cpu(tensor) for tensor in tensors)


def product_into(
    output: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, *, accumulates: bool = False
) -> Tensor:
    """`output` becomes `left @ right.T + bias`, or grows by `left @ right.T`. Its rows must be contiguous."""
    (rows, depth), columns = left.shape, len(right)
    fits = right.size(1) == depth and output.shape == (rows, columns) and output.stride(1) == 1
    if not fits or (bias is not None and (bias.shape, bias.dtype) != ((columns,), torch.float32)):
        found = ", ".join(f"{list(each.shape)} {each.dtype}" for each in (left, right, bias) if each is not None)
        raise RuntimeError(f"the inputs, weight and bias of a linear layer do not fit together: {found}")
    left, right = (matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in (left, right))
    native.Call(
        "Matmul",
        output,
        rows=rows,
        columns=columns,
        depth=depth,
        left=left,
        right=right,
        left_depth_stride=left.stride(1),
        right_depth_stride=right.stride(1),
        bias=None if bias is None else bias.contiguous(),
        output=output,
        accumulates=accumulates,
    ).on_cpu()
    return output
