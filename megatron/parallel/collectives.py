"""Differentiable collectives. Each is a pair: what happens to the tensor, and what happens to its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.parallel import functional
from megatron.parallel.group import Group

Step = Callable[[Tensor], Tensor]


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.step = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.step(grad), None, None


def _pair(tensor: Tensor, group: Group, forward: Step, backward: Step) -> Tensor:
    return tensor if group.size == 1 else _Pair.apply(tensor, forward, backward)


def fan_out(tensor: Tensor, group: Group) -> Tensor:
    """Every rank holds the tensor and is about to use it differently, so its gradient is the sum of theirs."""
    return _pair(tensor, group, lambda same: same.view_as(same), group.all_reduce)


def reduce(partial: Tensor, group: Group) -> Tensor:
    """The sum, for ranks that go on to do the same thing with it."""
    return _pair(partial, group, group.all_reduce, lambda grad: grad)


def join(part: Tensor, group: Group, lengths: Sequence[int]) -> Tensor:
    """The whole, for ranks that go on to do the same thing with it."""
    return _pair(part, group, lambda x: group.all_gather(x, lengths), lambda grad: group.own_part(grad, lengths))


def split(whole: Tensor, group: Group, lengths: Sequence[int]) -> Tensor:
    """This rank's part of a tensor that all hold. Each gets the whole gradient."""
    return _pair(whole, group, lambda x: group.own_part(x, lengths).clone(), lambda x: group.all_gather(x, lengths))


def gather(part: Tensor, group: Group, lengths: Sequence[int]) -> Tensor:
    """The whole, for ranks that go on to use it differently."""
    return _pair(part, group, lambda x: group.all_gather(x, lengths), lambda x: group.reduce_scatter(x, lengths))


def reduce_scatter(partial: Tensor, group: Group, lengths: Sequence[int]) -> Tensor:
    """This rank's part of the sum."""
    return _pair(partial, group, lambda x: group.reduce_scatter(x, lengths), lambda x: group.all_gather(x, lengths))


def all_to_all(tensor: Tensor, group: Group, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    return start_all_to_all(tensor, group, sent, received)()


def start_all_to_all(
    tensor: Tensor, group: Group, sent: Sequence[int], received: Sequence[int]
) -> Callable[[], Tensor]:
    """Sends at once, and gives a function that waits for the result; call it exactly once.

    Backward mirrors this: the gradient leaves where forward waited, so the same work lies between in both directions.
    """
    if group.size == 1:
        return lambda: tensor
    placeholder, in_flight = _Start.apply(tensor, group.name, sent, received)
    return lambda: _Wait.apply(placeholder, in_flight, group.name, sent, received)


class _Start(torch.autograd.Function):
    """The placeholder has the shape of what was sent, so a gradient that is still in flight can pass through it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str, sent: Sequence[int], received: Sequence[int]) -> Sequence[Tensor]:
        in_flight = functional.all_to_all(tensor, group, sent, received)
        ctx.mark_non_differentiable(in_flight)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tensor.new_empty(()).expand(tensor.shape), in_flight

    @staticmethod
    def backward(ctx: Any, in_flight: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return functional.wait(in_flight), None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, in_flight: Tensor, group: str, sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        ctx.way_back = group, received, sent
        return functional.wait(in_flight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return functional.all_to_all(grad, *ctx.way_back), None, None, None, None
