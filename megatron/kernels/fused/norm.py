"""RMSNorm and LayerNorm with the residual stream's addition inside them, in both directions.

A norm with a bias is LayerNorm, and one without is RMSNorm.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.fused.launch import TILE, as_rows, blocks, launch, power_of_two, with_strides

WIDEST_NORM = 16384  # a program holds a whole row
# Each program of the backward kernel sums the parameters' gradients over its own rows, which needs no atomics.
_BACKWARD_PROGRAMS = 512
_SUM_COLUMNS = 32


def normalize(hidden: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return add_and_normalize(hidden, None, weight, bias, epsilon)[1]


def add_and_normalize(
    hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The residual stream `hidden + update`, and its norm.

    Without an update the stream is a view of `hidden`. Going on from that view saves an addition in backward.
    """
    update = None if update is None else as_rows(update)
    stream, normed = _Norm.apply(as_rows(hidden), update, weight, bias, epsilon)
    return stream.view(hidden.shape), normed.view(hidden.shape)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        normed, statistics, *sums = _forward(hidden, update, weight, bias, epsilon)
        stream = sums[0] if sums else hidden
        ctx.save_for_backward(stream, weight, statistics)
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.set_materialize_grads(False)
        return stream, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_hidden, needs_update, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_weight = grad_bias = None
        if grad_normed is not None:
            stream, weight, statistics = ctx.saved_tensors
            has_bias = ctx.bias_dtype is not None
            grad_stream, partial_sums = _backward(stream, weight, statistics, grad_normed, grad_stream, has_bias)
            if needs_weight or needs_bias:
                grad_weight, *grad_biases = _sum(partial_sums, weight.dtype, ctx.bias_dtype)
                grad_bias = grad_biases[0] if has_bias else None
        return (
            grad_stream if needs_hidden else None,
            grad_stream if needs_update else None,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            None,
        )


@torch.library.custom_op("lockstep::norm", mutates_args=())
def _forward(
    hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    """The norm, each row's mean and inverse deviation, and if there is an update the sum."""
    normed, statistics, *sums = outputs = _new_outputs(hidden, update)
    rows, width = hidden.shape
    tile_rows, tile_columns = _tile(width)
    launch(
        "norm_forward",
        blocks(rows, tile_rows),
        hidden,
        *(None if tensor is None else with_strides(tensor) for tensor in (hidden, update, weight, bias)),
        normed,
        statistics,
        sums[0] if sums else None,
        rows,
        epsilon,
        tile=tile_rows * tile_columns,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return outputs


@_forward.register_fake
def _new_outputs(hidden: Tensor, update: Tensor | None, *_: Any) -> list[Tensor]:
    dtype = hidden.dtype if update is None else torch.promote_types(hidden.dtype, update.dtype)
    outputs = [hidden.new_empty(hidden.shape, dtype=dtype), hidden.new_empty(hidden.size(0), 2, dtype=torch.float32)]
    if update is not None:
        outputs.append(hidden.new_empty(hidden.shape, dtype=dtype))
    return outputs


@torch.library.custom_op("lockstep::norm_backward", mutates_args=())
def _backward(
    stream: Tensor, weight: Tensor, statistics: Tensor, grad_normed: Tensor, grad_stream: Tensor | None, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """The stream's whole gradient, and each program's share of the parameters': [programs, parameters, width]."""
    grad, partial_sums = _new_gradients(stream, weight, statistics, grad_normed, grad_stream, has_bias)
    rows, width = stream.shape
    tile_rows, tile_columns = _tile(width)
    launch(
        "norm_backward",
        len(partial_sums),
        stream,
        *(None if tensor is None else with_strides(tensor) for tensor in (stream, weight, grad_normed, grad_stream)),
        statistics.contiguous(),
        grad,
        partial_sums,
        rows,
        tile=tile_rows * tile_columns,
        HAS_BIAS=has_bias,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=tile_columns,
    )
    return grad, partial_sums


@_backward.register_fake
def _new_gradients(
    stream: Tensor, weight: Tensor, statistics: Tensor, grad_normed: Tensor, grad_stream: Tensor | None, has_bias: bool
) -> tuple[Tensor, Tensor]:
    rows, width = stream.shape
    programs = min(blocks(rows, _tile(width)[0]), _BACKWARD_PROGRAMS)
    return stream.new_empty(stream.shape), stream.new_empty(programs, 2 if has_bias else 1, width, dtype=torch.float32)


@torch.library.custom_op("lockstep::norm_parameter_gradients", mutates_args=())
def _sum(partial_sums: Tensor, weight_dtype: torch.dtype, bias_dtype: torch.dtype | None) -> list[Tensor]:
    grads = _new_sums(partial_sums, weight_dtype, bias_dtype)
    shares, _, width = partial_sums.shape
    launch(
        "norm_parameter_gradients",
        blocks(width, _SUM_COLUMNS),
        partial_sums,
        partial_sums,
        grads[0],
        None if bias_dtype is None else grads[1],
        shares,
        tile=TILE,
        WIDTH=width,
        ROWS=TILE // _SUM_COLUMNS,
        COLUMNS=_SUM_COLUMNS,
    )
    return grads


@_sum.register_fake
def _new_sums(partial_sums: Tensor, weight_dtype: torch.dtype, bias_dtype: torch.dtype | None) -> list[Tensor]:
    dtypes = [weight_dtype] if bias_dtype is None else [weight_dtype, bias_dtype]
    return [partial_sums.new_empty(partial_sums.size(2), dtype=dtype) for dtype in dtypes]


def _tile(width: int) -> tuple[int, int]:
    """The rows and columns that a program holds at a time."""
    columns = power_of_two(width)
    return max(TILE // columns, 1), columns
