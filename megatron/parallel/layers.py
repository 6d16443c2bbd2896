"""Tensor-parallel linear layers. Activations are [s, b, features].

`lengths` turns on Megatron's sequence parallelism: between the layers, each TP rank then holds that many tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.kernels.linear import linear, weight_gradient
from megatron.parallel import collectives
from megatron.parallel.group import Group
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule, constant, normal

Lengths = Sequence[int] | None


def enter(hidden: Tensor, group: Group, lengths: Lengths) -> Tensor:
    """Every token, for a computation that is split over TP."""
    return collectives.gather(hidden, group, lengths) if lengths else collectives.fan_out(hidden, group)


def leave(partial: Tensor, group: Group, lengths: Lengths) -> Tensor:
    """The sum of the TP ranks' results."""
    return collectives.reduce_scatter(partial, group, lengths) if lengths else collectives.reduce(partial, group)


def replicated(parameter: Tensor, group: Group, lengths: Lengths) -> Tensor:
    """A parameter that all TP ranks hold. When they see different tokens, its gradient is the sum of theirs."""
    return collectives.fan_out(parameter, group) if lengths else parameter


class ColumnParallelLinear(SlicedModule):
    """Several projections of the hidden state as one product. `outputs` maps each name to its width and our rows."""

    def __init__(self, config: ModelConfig, mesh: Mesh, outputs: Mapping[str, tuple[int, range]], bias: bool) -> None:
        super().__init__()
        self.group = mesh.tp_group

        def layout(kind: str, *inputs: int) -> Layout:
            parts = [Slice(f"{name}.{kind}", (width, *inputs), 0, rows) for name, (width, rows) in outputs.items()]
            return Layout(parts, sharded=True)

        dtype, random = config.params_dtype, normal(config.init_method_std, mesh)
        self.weight = self.new_parameter("weight", layout("weight", config.hidden_size), random, dtype)
        self.bias = self.new_parameter("bias", layout("bias"), constant(0), dtype) if bias else None

    def forward(self, hidden: Tensor, lengths: Lengths = None) -> Tensor:
        if lengths:
            return _GatheredLinear.apply(hidden, self.weight, self.bias, self.group, lengths)
        return linear(collectives.fan_out(hidden, self.group), self.weight, self.bias)


class RowParallelLinear(SlicedModule):
    """The projection back to the hidden size, from our `columns` of `width` features."""

    def __init__(self, config: ModelConfig, mesh: Mesh, name: str, width: int, columns: range) -> None:
        super().__init__()
        self.group = mesh.tp_group
        weight = Layout([Slice(f"{name}.weight", (config.hidden_size, width), 1, columns)], sharded=True)
        bias = Layout([Slice.whole(f"{name}.bias", config.hidden_size)], sharded=False)
        dtype, random = config.params_dtype, normal(config.init_method_std / (2 * config.num_layers) ** 0.5, mesh)
        self.weight = self.new_parameter("weight", weight, random, dtype)
        self.bias = self.new_parameter("bias", bias, constant(0), dtype) if config.add_bias_linear else None

    def forward(self, features: Tensor, lengths: Lengths = None) -> Tensor:
        if self.group.size == 1:
            return linear(features, self.weight, self.bias)
        output = leave(linear(features, self.weight), self.group, lengths)
        return output if self.bias is None else output + replicated(self.bias, self.group, lengths)


class _GatheredLinear(torch.autograd.Function):
    """Keeps only this rank's tokens for backward, and gathers them again: that is sequence parallelism's saving."""

    @staticmethod
    def forward(
        ctx: Any, part: Tensor, weight: Tensor, bias: Tensor | None, group: Group, lengths: Sequence[int]
    ) -> Tensor:
        ctx.save_for_backward(part, weight)
        ctx.group, ctx.lengths, ctx.has_bias = group, lengths, bias is not None
        return linear(group.all_gather(part, lengths), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        part, weight = (tensor.to(grad.dtype) for tensor in ctx.saved_tensors)
        grad_weight = weight_gradient(grad.flatten(0, 1), ctx.group.all_gather(part, ctx.lengths).flatten(0, 1))
        grad_part = ctx.group.reduce_scatter(linear(grad, weight.T), ctx.lengths)
        return grad_part, grad_weight, grad.sum((0, 1)) if ctx.has_bias else None, None, None
