"""Completes the gradients of a user's own parameters before DeepSpeed sums them over the replicas.

One that stages share is trained by the first of them. The others hand over their gradients before the step, show
DeepSpeed zeros, and get the new values after it. So it counts once in the norm and cannot drift apart.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megatron.parallel import Mesh, launch
from megatron.parallel.own_gradients import refuse_partial_gradients, sum_over_tp, warn_if_repeated
from megatron.parallel.own_tensors import OwnTensor
from megatron.training import zero
from megatron.training.model_tensors import ModelTensors


class OwnGradients:
    """Does nothing for a model without such parameters."""

    def __init__(self, tensors: ModelTensors, mesh: Mesh) -> None:
        self._tensors, self._mesh = tensors, mesh
        self._shared = [each for each in tensors.shared if each.is_trained]
        self._from_copies: dict[str, Tensor] = {}
        self._is_partial: dict[str, Tensor] = {}
        trained = [own for own in tensors.own if own.tensor.requires_grad]
        checked = [own for own in trained if not own.is_split_by_tokens]
        self._has_checks = mesh.tp > 1 and any(mesh.pp_group.gather_ints(len(checked)))
        self._is_first_step = True
        for own in trained:
            if mesh.sequence_group.size > 1 and not own.is_in_stack:
                own.tensor.register_hook(partial(self._warn_if_repeated, own))
            if own.is_copy:
                own.tensor.register_hook(partial(self._set_aside, own))
            elif mesh.tp > 1:
                own.tensor.register_hook(partial(self._sum_over_tp, own))

    def _warn_if_repeated(self, own: OwnTensor, grad: Tensor) -> None:
        if self._is_first_step:  # since it waits for the GPU
            warn_if_repeated(own, grad, self._mesh.sequence_group)

    def _set_aside(self, own: OwnTensor, grad: Tensor) -> Tensor:
        self._from_copies[own.name] = grad.to(torch.float32, copy=True).add_(self._from_copies.get(own.name, 0))
        return torch.zeros_like(grad)

    def _sum_over_tp(self, own: OwnTensor, grad: Tensor) -> Tensor:
        whole, is_partial = sum_over_tp(own, grad, self._mesh.tp_group)
        self._is_partial[own.name] = is_partial | self._is_partial.get(own.name, False)
        return whole

    def before_step(self, backward: Callable[[Tensor], None]) -> None:
        """`backward` is the engine's, without the loss scale, which the gradients already have."""
        ranks = self._mesh.pp_group
        owned = []
        for shared in self._shared:
            zeros = torch.zeros(shared.shape, dtype=torch.float32, device=launch.local_device())
            total = ranks.all_reduce(self._from_copies.pop(shared.name, zeros))
            if ranks.rank == shared.owner:
                owned.append((shared.held[0].tensor, total))
        if owned:
            # ZeRO takes a gradient only from a backward pass, so this is a pass that has these gradients.
            with zero.gathered(parameter for parameter, _ in owned):
                backward(torch.stack([(parameter.float() * total).sum() for parameter, total in owned]).sum())
        if self._has_checks:
            refuse_partial_gradients(self._is_partial, self._mesh.world)

    def after_step(self) -> None:
        self._is_first_step = False
        for shared in self._shared:
            self._tensors.update_copies(shared)
