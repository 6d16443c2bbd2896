"""Gives a call's routers what they need, and collects their balance losses."""

from collections.abc import Iterable

from torch import Tensor

from megatron.errors import UsageError
from megatron.execution.balance import Balance, BalanceGroups, Routing
from megatron.execution.context import Context
from megatron.kernels.dropout import derive_seed
from megatron.kernels.transfer import to_device


def routing_for(context: Context, batch: int, groups: BalanceGroups | None, seed: int | None) -> Routing:
    mesh, shape = context.mesh, [batch, sum(context.sp_lengths)]
    if groups is None:
        segments = context.mask.query_segments
        numbers, balance = None if segments is None else (segments != 0).expand(shape), Balance(context.config)
    elif list(groups.numbers.shape) == shape:
        count = int(groups.numbers.max()) if groups.numbers.numel() else 0
        numbers, balance = groups.numbers, Balance(context.config, max(count, 1), groups.weight_per_token)
    else:
        raise UsageError(
            f"balance_groups has shape {list(groups.numbers.shape)}, not {shape}: it covers all ranks' parts"
        )
    if numbers is not None:
        own = context.sp_cut.part(numbers.T.long(), mesh.sequence_rank)
        own = context.tp_cut.part(own, mesh.tp_rank) if context.tp_cut else own
        numbers = to_device(own.contiguous(), context.device)
    if seed is not None:  # TP ranks that hold the same tokens must make the same choices
        seed = derive_seed(seed, "routing", mesh.dp_rank, mesh.sequence_rank, mesh.tp_rank if context.tp_cut else 0)
    is_generating = context.get_present or context.inference_params is not None
    return Routing(numbers, seed, None if is_generating else balance)


def balance_losses(
    context: Context, result: Tensor, layers: Iterable[int], with_stages: bool = False
) -> tuple[Tensor, ...]:
    """Of a call that has run these layers and given this result. There are none without experts."""
    if context.routing is None or context.routing.balance is None:
        return ()
    mesh = context.mesh
    ranks = [mesh.model_group if context.tp_cut else mesh.sequence_group]
    if with_stages:
        ranks.append(mesh.pp_group)
    return context.routing.balance.losses(result, layers, ranks)
