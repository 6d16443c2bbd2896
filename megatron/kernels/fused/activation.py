"""SwiGLU, as one launch in each direction."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.fused.launch import TILE, as_rows, blocks, launch, power_of_two, with_strides

_MOST_COLUMNS = 1024  # in a tile; wider ones would leave more of a row's last tile idle


def swiglu(features: Tensor) -> Tensor:
    """silu(gate) x up, where the last dimension holds the gate and then up."""
    return _SwiGLU.apply(as_rows(features)).view(*features.shape[:-1], features.size(-1) // 2)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return _forward(features)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _backward(*ctx.saved_tensors, grad)


@torch.library.custom_op("lockstep::swiglu", mutates_args=())
def _forward(features: Tensor) -> Tensor:
    output = _new_output(features)
    _launch("swiglu_forward", features, output)
    return output


@_forward.register_fake
def _new_output(features: Tensor) -> Tensor:
    return features.new_empty(features.size(0), features.size(1) // 2)


@torch.library.custom_op("lockstep::swiglu_backward", mutates_args=())
def _backward(features: Tensor, grad: Tensor) -> Tensor:
    grad_features = _new_gradient(features, grad)
    _launch("swiglu_backward", features, with_strides(grad), grad_features)
    return grad_features


@_backward.register_fake
def _new_gradient(features: Tensor, grad: Tensor) -> Tensor:
    return features.new_empty(features.shape)


def _launch(name: str, features: Tensor, *others: Any) -> None:
    rows, width = features.size(0), features.size(1) // 2
    tile_columns = min(power_of_two(width), _MOST_COLUMNS)
    tile_rows = TILE // tile_columns
    programs = blocks(rows, tile_rows) * blocks(width, tile_columns)
    arguments = with_strides(features), *others, rows
    launch(name, programs, features, *arguments, tile=TILE, WIDTH=width, ROWS=tile_rows, COLUMNS=tile_columns)
