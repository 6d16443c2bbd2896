"""The helpers of Megatron-DeepSpeed's `megatron.utils`."""

import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron.compat.global_vars import get_args
from megatron.config.arguments import core_transformer_config_from_args
from megatron.data.batch import document_marks
from megatron.model import core_config
from megatron.model.rotary import rotation_at
from megatron.parallel import Mesh, launch
from megatron.parallel.own_tensors import find_own_tensors, match_across_ranks
from megatron.parallel.slices import Layout, parameter_layouts
from megatron.training import zero


def is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def is_last_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def print_rank_0(message: object) -> None:
    if is_rank_0():
        print(message, flush=True)


def print_rank_last(message: object) -> None:
    if is_last_rank():
        print(message, flush=True)


def get_ltor_masks_and_position_ids(
    data: Tensor,
    eod_token: int,
    reset_position_ids: bool,
    reset_attention_mask: bool,
    eod_mask_loss: bool,
    skip_mask: bool = False,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The attention mask, the loss mask and the positions of [b, s] tokens.

    The mask is [b or 1, 1, s, s], True where hidden. With `skip_mask` it is each token's document, or None for one.
    """
    loss_mask, positions, documents = document_marks(
        data, eod_token, reset_position_ids, reset_attention_mask, eod_mask_loss
    )
    if positions is None:
        positions = torch.arange(data.size(1), device=data.device).expand_as(data)
    if skip_mask:
        return documents, loss_mask, positions
    config = core_config.flags_config()
    if config and config.attention_window and config.attention_window < data.size(1):
        warnings.warn(
            f"a 4-D mask replaces the model's attention window of {config.attention_window} tokens; to keep the "
            "window, pass skip_mask=True, which Megatron-DeepSpeed's scripts do under --use-flash-attn",
            stacklevel=2,
        )
    documents = torch.ones_like(data[:1]) if documents is None else documents
    return ~(documents[:, None, :, None] == documents[:, None, None]).tril_(), loss_mask, positions


def average_losses_across_data_parallel_group(losses: Iterable[Tensor]) -> Tensor:
    mesh = Mesh.default()
    return mesh.dp_group.all_reduce(torch.cat([loss.detach().reshape(1) for loss in losses])) / mesh.dp


def update_rotary_pos_emb(seq_length: int) -> None:
    """Sets `args.rotary_pos_emb` to (cos, sin), each [s, 1, 1, channels]. The model makes its own."""
    args, positions = get_args(), torch.arange(seq_length, device=launch.local_device())[None]
    rotation = rotation_at(positions, core_transformer_config_from_args(args))
    args.rotary_pos_emb = tuple(torch.cat([table, table], dim=-1) for table in rotation)


def unwrap_model(model: Any, module_instances: Any = None) -> Any:
    """A model, or a list of them, without DeepSpeed's engine or any other wrapper that has a `module`."""
    if isinstance(model, list | tuple):
        return [unwrap_model(each) for each in model]
    return unwrap_model(model.module) if isinstance(getattr(model, "module", None), nn.Module) else model


def _counted_parameters(model: nn.Module | Sequence[nn.Module]) -> list[tuple[Tensor, Layout]]:
    """Those that this rank answers for, so that the ranks of `mesh.weights_group` have each element once."""
    stages, mesh = nn.ModuleList([model] if isinstance(model, nn.Module) else model), Mesh.default()
    # Only stages can share a tensor, and only they need to ask each other.
    own_tensors = match_across_ranks(stages, mesh)[0] if mesh.pp > 1 else find_own_tensors(stages)
    parameters: list[tuple[Tensor, Layout]] = list(parameter_layouts(stages))
    parameters += [(own.tensor, own.layout) for own in own_tensors if isinstance(own.tensor, nn.Parameter)]
    return [(parameter, layout) for parameter, layout in parameters if layout.is_counted(mesh.tp_rank, mesh.ep_rank)]


def calc_params_l2_norm(model: nn.Module | Sequence[nn.Module]) -> float:
    total = torch.zeros((), dtype=torch.float64, device=launch.local_device())
    for parameter, _ in _counted_parameters(model):
        with zero.gathered([parameter]):
            total += torch.linalg.vector_norm(parameter.detach(), dtype=torch.float64).square()
    return math.sqrt(Mesh.default().weights_group.all_reduce(total).item())


def get_parameters_in_billions(model: nn.Module | Sequence[nn.Module]) -> float:
    layouts = [layout for _, layout in _counted_parameters(model)]
    # A rank without experts has only placeholders.
    own = sum(math.prod(layout.shape) for layout in layouts if layout.slices[0].span or not layout.is_expert)
    return sum(Mesh.default().weights_group.gather_ints(own)) / 1e9


def report_memory(name: str) -> None:
    if Mesh.default().dp_rank == 0:
        print(
            f"[Rank {get_args().rank}] {name} memory (MB) | max allocated: {launch.peak_memory() / 2**20}", flush=True
        )


def found_kill_switch() -> bool:
    return bool(get_args().kill_switch_file) and Path(get_args().kill_switch_file).exists()
