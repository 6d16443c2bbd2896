"""Embeddings that are tied across pipeline stages.

Only the first stage trains them. The last holds a plain tensor that DeepSpeed does not see: it hands over its gradient
before the step and gets the new values after it. So the table counts once in the norm and cannot drift apart.
"""

from typing import Any

import torch
from torch import Tensor, nn

from megatron.parallel import Mesh, launch
from megatron.parallel.links import TensorSpec
from megatron.training import zero


class TiedEmbeddings:
    """Does nothing on a rank that holds no such table."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh = mesh
        self._trained: Tensor | None = None
        self._copy: Tensor | None = None
        self._grad: Tensor | None = None
        self._is_due = False
        self._grad_spec: TensorSpec | None = None
        tables: list[Any] = [module for module in model.modules() if getattr(module, "is_tied_across_stages", False)]
        # In one process the two ends are one parameter, so freezing either freezes both.
        frozen_ends = [table for table in tables if not table.weight.requires_grad]
        self.is_frozen = any(mesh.pp_group.gather_ints(len(frozen_ends)))
        for table in tables:
            shape, dtype = tuple(table.layouts["weight"].shape), table.weight.dtype
            # In fp16 the sum over the micro-batches may overflow, though none of its terms does.
            self._grad_spec = TensorSpec(shape, torch.float32 if dtype == torch.float16 else dtype)
            if table.layouts["weight"].is_copy:
                del table.layouts["weight"], table.weight
                table.weight = self._copy = torch.empty(shape, dtype=dtype, device=launch.local_device())
                if not self.is_frozen:
                    self._copy.requires_grad_().register_post_accumulate_grad_hook(self._collect)
            else:
                self._trained = table.weight.requires_grad_(not self.is_frozen)
                if not self.is_frozen:
                    table.weight.register_hook(self._add_gradient_of_copy)

    def _collect(self, copy: Tensor) -> None:
        """The micro-batches are summed in fp32."""
        assert copy.grad is not None
        self._grad = copy.grad.float() if self._grad is None else self._grad.add_(copy.grad)
        copy.grad = None

    def _add_gradient_of_copy(self, grad: Tensor) -> Tensor:
        if not self._is_due:
            return grad
        self._is_due = False
        assert self._trained is not None
        from_copy = self._mesh.links.forward.take().to(grad.device)
        total = zero.fp32_sum(self._trained)
        if total is None:
            return (grad + from_copy).to(grad.dtype)
        total.add_(self._mesh.ep_group.all_reduce(from_copy.float()))  # since it goes past the hook that does this
        return grad

    def before_last_backward(self) -> None:
        """The last stage has ended its passes by now, so its gradient is whole, and travels under our last one."""
        if self._trained is not None and not self.is_frozen:
            self._mesh.links.forward.start(self._grad_spec)
            self._is_due = True

    def send_gradient(self) -> None:
        if self._grad_spec is not None and self._grad is not None:
            self._mesh.links.forward.send(self._grad.to(self._grad_spec.dtype))
            self._grad = None

    @torch.no_grad()
    def update_copy(self) -> None:
        if self._trained is not None:
            with zero.gathered([self._trained]):
                self._mesh.links.backward.send(self._trained)
        elif self._copy is not None:
            self._copy.copy_(self._mesh.links.backward.receive(TensorSpec.of(self._copy)))
