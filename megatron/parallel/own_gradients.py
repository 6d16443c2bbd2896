"""How the ranks' gradients of a user's own parameter combine, and the checks that they combine as assumed."""

import warnings

import torch
from torch import Tensor, nn

from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.mesh import Mesh
from megatron.parallel.own_tensors import (
    OwnTensor,
    SharedTensor,
    find_own_tensors,
    is_marked_as_split,
    is_stage,
    match_across_ranks,
)

# Whole gradients differ between TP ranks only where a kernel sums in no fixed order. Partial ones are unrelated.
_GRADIENT_TOLERANCE = 0.02


def sum_over_tp(own: OwnTensor, grad: Tensor, ranks: Group) -> tuple[Tensor, Tensor]:
    """The whole gradient, the same on all TP ranks, and whether this rank's should have been whole and was not."""
    part = grad.to(torch.promote_types(grad.dtype, torch.float32))
    total = ranks.all_reduce(part)
    if own.is_split_by_tokens:
        return total.to(grad.dtype), total.new_zeros((), dtype=torch.bool)
    mean = total / ranks.size
    return mean.to(grad.dtype), (part - mean).norm() > _GRADIENT_TOLERANCE * mean.norm()


def refuse_partial_gradients(verdicts: dict[str, Tensor], ranks: Group) -> None:
    """`verdicts` are those of `sum_over_tp`, by name. Every one of `ranks` raises if any has found such a gradient."""
    found = torch.stack(list(verdicts.values())).tolist() if verdicts else []
    names = [name for name, is_partial in zip(verdicts, found, strict=True) if is_partial]
    if any(ranks.gather_ints(len(names))):
        name = min(name for theirs in ranks.gather_objects(names) for name in theirs)
        raise UsageError(
            f"the tensor-parallel ranks have different gradients for {name}, so each has only a part. If it acts on a "
            "rank's own heads or features, use it as mesh.shared(parameter, config). Under --sequence-parallel, "
            "register it on the embedding, the encoder or the layer whose hidden states it acts on"
        )


def warn_if_repeated(own: OwnTensor, grad: Tensor, ranks: Group) -> None:
    """Ulysses ranks hold different tokens, so equal gradients come from something that they all hold.

    It is no error, since scalars in half precision may be equal by chance.
    """
    by_rank = ranks.all_gather(grad.reshape(1, -1))
    if grad.any() and (by_rank == by_rank[0]).all():
        warnings.warn(
            f"all Ulysses ranks have the same gradient for {own.name}, and their sum counts it {ranks.size} times; "
            "if it acts on the loss, use it as mesh.counted_once(parameter)",
            stacklevel=2,
        )


def reduce_own_gradients(model: nn.Module, mesh: Mesh) -> None:
    """Over the stages that share a parameter, and over TP."""
    is_pipeline = mesh.pp > 1 and is_stage(model)
    if is_pipeline:
        own_tensors, shared = match_across_ranks(model, mesh)
        for each in shared:
            _reduce_over_stages(each, mesh, next(model.parameters()).device)
    else:
        own_tensors = find_own_tensors(model)
    verdicts = {}
    for own in own_tensors:
        grad = own.tensor.grad
        if mesh.sequence_group.size > 1 and grad is not None and not own.is_in_stack and is_stage(model):
            warn_if_repeated(own, grad, mesh.sequence_group)
        if mesh.tp > 1 and grad is not None and not is_marked_as_split(own):
            whole, verdicts[own.name] = sum_over_tp(own, grad, mesh.tp_group)
            grad.copy_(whole)
    if mesh.tp > 1 and is_pipeline:  # another stage may have such parameters, even if this one has none
        refuse_partial_gradients(verdicts, mesh.world)
    elif verdicts:
        refuse_partial_gradients(verdicts, mesh.tp_group)


def _reduce_over_stages(shared: SharedTensor, mesh: Mesh, device: torch.device) -> None:
    """Without a schedule every stage gets the model's result, so a parameter that acts on it has its whole gradient on
    each. One within the stack has a part on each.
    """
    ranks = mesh.pp_group
    grads = [own.tensor.grad for own in shared.held if own.tensor.grad is not None]
    users = sum(ranks.gather_ints(len(grads)))
    if not shared.is_trained or not users:
        for own in shared.held:
            own.tensor.grad = None
        return
    result = ranks.all_reduce(sum(grads, torch.zeros(shared.shape, dtype=shared.dtype, device=device)))
    if not shared.is_in_stack:
        result = result / users
        is_partial = any((grad - result).norm() > _GRADIENT_TOLERANCE * result.norm() for grad in grads)
        if any(mesh.world.gather_ints(int(is_partial))):
            raise UsageError(
                f"the pipeline's stages have different gradients for {shared.name}; if it acts on their layers and "
                "not on the model's result, register it on the model's encoder"
            )
    for own in shared.held:
        own.tensor.grad = result.clone()
