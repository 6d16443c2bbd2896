"""Tensor-parallel linear layers. Activations are [s, b, features].

`lengths` turns on Megatron's sequence parallelism: between the layers, each TP rank then holds that many tokens.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.config import ModelConfig
from megatron.kernels.linear import linear, weight_gradient
from megatron.parallel import collectives, overlap
from megatron.parallel.adapters import ColumnAdapter, Dropouts, RowAdapter, name_of_a
from megatron.parallel.group import Group
from megatron.parallel.initialization import Initializer, constant
from megatron.parallel.mesh import Mesh
from megatron.parallel.overlap import Lengths
from megatron.parallel.slices import Layout, Slice, SlicedModule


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

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        outputs: Mapping[str, tuple[int, range]],
        bias: bool,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__()
        self.group = mesh.tp_group

        def layout(kind: str, *inputs: int) -> Layout:
            parts = [Slice(f"{name}.{kind}", (width, *inputs), 0, rows) for name, (width, rows) in outputs.items()]
            return Layout(parts, sharded=True)

        weights, biases, dtype = layout("weight", config.hidden_size), layout("bias"), config.params_dtype
        initializer = initializer or Initializer.default(mesh)
        self.weight = self.new_parameter("weight", weights, initializer.normal(weights, config.init_method_std, dtype))
        self.bias = self.new_parameter("bias", biases, constant(biases, 0, dtype)) if bias else None
        is_adapted = any(name_of_a(config, name) for name in outputs)
        self.adapter = ColumnAdapter(config, self.group, outputs, initializer) if is_adapted else None

    def forward(self, hidden: Tensor, lengths: Lengths = None, dropouts: Dropouts | None = None) -> Tensor:
        if not isinstance(self.adapter, ColumnAdapter):  # a user may keep a module of their own under that name
            return self._product(hidden, lengths)
        return self.adapter(hidden, lengths, dropouts) + self._product(hidden, lengths)

    def _product(self, hidden: Tensor, lengths: Lengths) -> Tensor:
        if self.group.size == 1:
            return linear(hidden, self.weight, self.bias)
        return _ColumnProduct.apply(autocast(hidden), self.weight, self.bias, self.group, lengths)


class RowParallelLinear(SlicedModule):
    """The projection back to the hidden size, from our `columns` of `width` features."""

    def __init__(
        self,
        config: ModelConfig,
        mesh: Mesh,
        name: str,
        width: int,
        columns: range,
        initializer: Initializer | None = None,
    ) -> None:
        super().__init__()
        self.group = mesh.tp_group
        weight = Layout([Slice(f"{name}.weight", (config.hidden_size, width), 1, columns)], sharded=True)
        bias = Layout([Slice.whole(f"{name}.bias", config.hidden_size)], sharded=False)
        dtype, std = config.params_dtype, config.init_method_std / (2 * config.num_layers) ** 0.5
        initializer = initializer or Initializer.default(mesh)
        self.weight = self.new_parameter("weight", weight, initializer.normal(weight, std, dtype))
        self.bias = self.new_parameter("bias", bias, constant(bias, 0, dtype)) if config.add_bias_linear else None
        is_adapted = name_of_a(config, name) is not None
        self.adapter = RowAdapter(config, self.group, name, width, columns, initializer) if is_adapted else None

    def forward(self, features: Tensor, lengths: Lengths = None, dropouts: Dropouts | None = None) -> Tensor:
        if not isinstance(self.adapter, RowAdapter):
            return self._product(features, lengths)
        # The adapter comes first, so that recomputation can still stop before the large product.
        return self.adapter(features, lengths, dropouts) + self._product(features, lengths)

    def _product(self, features: Tensor, lengths: Lengths) -> Tensor:
        if self.group.size == 1:
            return linear(features, self.weight, self.bias)
        features = autocast(features)
        placeholder = _RowGradients.apply(features, self.weight, self.group, lengths)
        output = _RowProduct.apply(placeholder, features.detach(), self.weight.detach(), self.group, lengths)
        return output if self.bias is None else output + replicated(self.bias, self.group, lengths)


def autocast(activation: Tensor) -> Tensor:
    """The functions below compute and send in their activation's precision, and cast the parameters to it."""
    device = activation.device.type
    if torch.is_autocast_enabled(device) and activation.dtype != torch.float64:
        return activation.to(torch.get_autocast_dtype(device))
    return activation


class _ColumnProduct(torch.autograd.Function):
    """With `lengths` it keeps only our tokens, and gathers again in backward: sequence parallelism's saving."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, group: Group, lengths: Lengths
    ) -> Tensor:
        needs_hidden, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(hidden if needs_weight else None, weight if needs_hidden else None)
        ctx.group, ctx.lengths = group, lengths
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        if lengths:
            return overlap.gather_and_multiply(hidden, weight, bias, group, lengths)[0]
        return linear(hidden, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The tokens travel under the input's gradient, and that gradient under the weight's."""
        (hidden, weight), group, lengths = ctx.saved_tensors, ctx.group, ctx.lengths
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad, grad_weight = grad.contiguous(), None
        if needs_weight and lengths:
            wait_for_tokens = overlap.start_gather(hidden, group, lengths)
        if needs_hidden:
            wait_for_sum = overlap.start_reduction(linear(grad, weight.to(grad.dtype).T), group, lengths)
        if needs_weight:
            whole = wait_for_tokens() if lengths else hidden
            grad_weight = weight_gradient(grad.flatten(0, 1), whole.flatten(0, 1))
        grad_bias = grad.sum((0, 1)) if needs_bias else None
        return wait_for_sum() if needs_hidden else None, grad_weight, grad_bias, None, None


class _RowGradients(torch.autograd.Function):
    """The backward half of a row layer. Forward only saves, and gives an empty placeholder of the output's shape.

    A function's tensors are saved after its forward has run, and recomputation stops at the last tensor saved. So one
    function for both directions would repeat the product and its reduction, which no gradient needs.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, group: Group, lengths: Lengths) -> Tensor:
        needs_features, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(features if needs_weight else None, weight if needs_features else None)
        if lengths:
            # The same numbers. The compiler hands backward a varying length only if forward has found it for itself.
            lengths = [part.size(0) for part in features.split(list(lengths))]
        ctx.group, ctx.lengths = group, lengths
        tokens = lengths[group.rank] if lengths else len(features)
        return features.new_empty(()).expand(tokens, features.size(1), len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (features, weight), group, lengths = ctx.saved_tensors, ctx.group, ctx.lengths
        needs_features, needs_weight = ctx.needs_input_grad[:2]
        grad_features = None
        if needs_features and lengths:
            grad_features, grad = overlap.gather_and_multiply(grad, weight.to(grad.dtype).T, None, group, lengths)
        elif needs_features:
            grad_features = linear(grad, weight.to(grad.dtype).T)
        elif lengths:
            grad = group.all_gather(grad, lengths)
        grad_weight = weight_gradient(grad.flatten(0, 1), features.flatten(0, 1)) if needs_weight else None
        return grad_features, grad_weight, None, None


class _RowProduct(torch.autograd.Function):
    """The forward half of a row layer. Its gradient goes back through the placeholder."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, features: Tensor, weight: Tensor, group: Group, lengths: Lengths
    ) -> Tensor:
        return overlap.multiply_and_reduce(features, weight.to(features.dtype), group, lengths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None
