"""Rotary positions for the queries and the keys together, as one launch in each direction."""

from typing import Any

import torch
from torch import Tensor

from megatron.kernels.fused.launch import TILE, launch, power_of_two, with_strides


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The heads are [s, b, heads, d], and the tables [s, b or 1, 1, n]. Channel i turns with i + n; from 2n on none."""
    return _Rotate.apply(query, key, cos, sin, 1.0)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: float) -> tuple[Tensor, Tensor]:
        ctx.inverse = cos, sin, -sign
        return _turn(query, key, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        return *_Rotate.apply(grad_query, grad_key, *ctx.inverse), None, None, None


@torch.library.custom_op("lockstep::rotary", mutates_args=())
def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: float) -> tuple[Tensor, Tensor]:
    length, batch, query_heads, size = query.shape
    key_heads, half = key.size(2), cos.size(-1)
    outputs = _new_outputs(query, key)
    # expand refuses what does not fit, which the kernel would read out of bounds.
    key = key.expand(length, batch, key_heads, size)
    cos, sin = (table.expand(length, batch, 1, half) for table in (cos, sin))
    channels = power_of_two(half)
    most_heads = max(TILE // (2 * channels), 1)
    query_step, key_step = (min(power_of_two(heads), most_heads) for heads in (query_heads, key_heads))
    launch(
        "rotary",
        length * batch,
        query,
        *(with_strides(tensor) for tensor in (query, key, cos, sin)),
        *outputs,
        batch,
        sign,
        tile=2 * channels * query_step,
        QUERY_HEADS=query_heads,
        QUERY_STEP=query_step,
        KEY_HEADS=key_heads,
        KEY_STEP=key_step,
        SIZE=size,
        HALF=half,
        CHANNELS=channels,
    )
    return outputs


@_turn.register_fake
def _new_outputs(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(*query.shape[:2], key.size(2), query.size(3))
