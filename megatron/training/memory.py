"""A rank's memory: whether the weights can fit, and how large the buffers beside them may be."""

import math

import psutil
import torch
from torch import nn

from megatron.checkpointing.native import BUFFER_BYTES
from megatron.config.run import RunConfig
from megatron.errors import UsageError
from megatron.execution.heap import C_LIBRARY, release_freed_memory
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import parameter_layouts
from megatron.training.sizes import dense_weights, expert_weights

SMALLEST_BUFFER = 2**18  # elements; a smaller one would only add messages and files
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # glibc's settings of `mallopt`


def zero_buffer_sizes(model: nn.Module) -> dict[str, int]:
    """Defaults for DeepSpeed's keys, in elements. Its own are the upper limits, which 8B weights reach.

    These buffers do not shrink as ranks are added, so one that can hold the whole model undoes the partitioning.
    """
    return {
        "reduce_bucket_size": min(_part_of_weights(model, 16), 500_000_000),
        "stage3_max_live_parameters": min(_part_of_weights(model, 8), 1_000_000_000),
        "stage3_max_reuse_distance": min(_part_of_weights(model, 8), 1_000_000_000),
    }


def save_buffer_bytes(model: nn.Module) -> int:
    """How much of a checkpoint a rank collects before it writes a file."""
    return min(_part_of_weights(model, 8) * torch.float32.itemsize, BUFFER_BYTES)


def is_large(model: nn.Module) -> bool:
    """Whether its weights outweigh the process's imports, so that the memory beside them is worth some time."""
    return _part_of_weights(model, 1) >= 2**26


def _part_of_weights(model: nn.Module, parts: int) -> int:
    """Of this rank's TP slices and pipeline stages, however ZeRO has partitioned them."""
    weights = sum(math.prod(layout.shape) for _, layout in parameter_layouts(model))
    return max(weights // parts, SMALLEST_BUFFER)


def share_one_heap() -> None:
    """Before the ranks connect. Each of gloo's threads would grow a heap of its own with its copies of messages."""
    if not torch.cuda.is_available():
        _set_allocator({_M_ARENA_MAX: 1})


def keep_freed_memory() -> None:
    """Let a step use the last one's pages. glibc would return large tensors' pages, and fault on each one again."""
    _set_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def stop_keeping_freed_memory() -> None:
    """These are the values that glibc reaches by itself in a program with large tensors."""
    _set_allocator({_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20})
    release_freed_memory()


def _set_allocator(settings: dict[int, int]) -> None:
    if mallopt := getattr(C_LIBRARY, "mallopt", None):
        for setting, value in settings.items():
            mallopt(setting, value)


def check_weights_fit(run: RunConfig, mesh: Mesh) -> None:
    """Refuse a model that cannot fit, before memory and patience are spent on finding that out.

    It counts only a rank's share of the matrices, so a model that passes may still be too large.
    """
    model, device = run.model, launch.local_device()
    weights = dense_weights(model) + expert_weights(model)
    if model.learned_positions:
        weights += (model.max_position_embeddings or 0) * model.hidden_size
    sharers = mesh.world.size if run.optimizer.zero_stage == 3 else mesh.weights_group.size
    needed = weights * model.params_dtype.itemsize // sharers
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > memory:
        raise UsageError(
            f"--num-layers {model.num_layers} of --hidden-size {model.hidden_size} and --ffn-hidden-size "
            f"{model.ffn_hidden_size} make {weights / 1e9:,.1f}B weights, which need {needed / 2**30:,.0f} GiB on each "
            f"rank, and the {'GPU' if device.type == 'cuda' else 'machine'} has {memory / 2**30:,.0f} GiB; "
            "check the sizes, or split the model over more ranks; `python -m megatron plan` says how"
        )
