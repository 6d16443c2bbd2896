"""A model's place in the pipeline. Hidden states and their gradients pass between stages inside autograd."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.parallel.group import even_lengths, spans
from megatron.parallel.links import TensorSpec
from megatron.parallel.mesh import Mesh

_active: ContextVar["Stage | None"] = ContextVar("active", default=None)


@dataclass(frozen=True)
class Stage:
    """Stage i runs on pipeline rank i modulo their number.

    Under a schedule, only the last stage has the model's result. Without one, a call runs the stages in turn and all
    get the result.
    """

    mesh: Mesh
    index: int
    count: int
    is_scheduled: bool = False

    @classmethod
    def on(cls, mesh: Mesh) -> "Stage":
        """For code that was given no stage: the one that a script is building or running, else this rank's only one."""
        stage = _active.get()
        return stage if stage and stage.mesh is mesh else cls(mesh, mesh.pp_rank, mesh.pp)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Around a script's model provider and forward step, whose signatures have no place for the stage."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def layers(self, total: int) -> range:
        if total < self.count:
            raise UsageError(f"{self.count} pipeline stages need as many layers, but the model has {total}")
        return spans(even_lengths(total, self.count))[self.index]

    def receive(self, hidden: Tensor) -> Tensor:
        """The stage's input: `hidden` on the first, and elsewhere what the stage before sends to that device."""
        return (
            hidden if self.is_first else _Receive.apply(torch.empty(0, device=hidden.device, requires_grad=True), self)
        )

    def pass_on(self, hidden: Tensor) -> Tensor:
        """Send the stage's output. Backward from the scalar that this gives waits for the next stage's gradient."""
        if torch.is_grad_enabled() and not hidden.requires_grad:  # a frozen first stage must still take that gradient
            hidden = hidden.detach().requires_grad_()
        return _PassOn.apply(hidden, self)

    def share(self, result: Tensor) -> Tensor:
        """What a call returns, given the last stage's result or another's scalar."""
        if self.is_scheduled or self.count == 1:
            return result
        ranks = self.mesh.pp_group
        shape, dtype = ranks.gather_objects((result.shape, result.dtype))[-1]
        if self.is_last:
            ranks.broadcast(result.detach(), ranks.size - 1)
            return result
        return _StandIn.apply(result, ranks.broadcast(result.new_empty(shape, dtype=dtype), ranks.size - 1))


class _Receive(torch.autograd.Function):
    """A schedule starts the messages between its passes. Without one, each travels when it is needed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, stage: Stage) -> Tensor:
        ctx.stage, link = stage, stage.mesh.links.forward
        hidden = link.take() if stage.is_scheduled else link.receive(None)
        return hidden.to(anchor.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        link = ctx.stage.mesh.links.backward
        if ctx.stage.is_scheduled:
            link.post(grad)
        else:
            link.send(grad)
        return None, None


class _PassOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, stage: Stage) -> Tensor:
        ctx.stage, ctx.spec, link = stage, TensorSpec.of(hidden), stage.mesh.links.forward
        if stage.is_scheduled:
            link.post(hidden)
        else:
            link.send(hidden, with_header=True)
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        link = ctx.stage.mesh.links.backward
        # The last stage has applied the loss scale and every other factor.
        received = link.take() if ctx.stage.is_scheduled else link.receive(ctx.spec)
        return received.to(grad.device), None


class _StandIn(torch.autograd.Function):
    """Has the last stage's value, and starts this stage's backward."""

    @staticmethod
    def forward(ctx: Any, scalar: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros((), dtype=torch.float32), None
