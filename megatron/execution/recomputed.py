"""Runs a stack's layers, and checkpoints those that are to be computed again in the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron.config import ModelConfig
from megatron.execution.chunks import Chunks, as_chunks, as_tensor
from megatron.execution.context import Context, Past
from megatron.execution.offload import OffloadedInputs


class LayerGroup(NamedTuple):
    layers: range  # counted within the pipeline stage
    is_checkpointed: bool  # only the group's input is kept for the backward pass


def group_layers(config: ModelConfig, count: int) -> list[LayerGroup]:
    is_uniform = config.recompute_granularity == "full" and config.recompute_method != "block"
    size = config.recompute_num_layers if is_uniform else 1
    groups = []
    for first in range(0, count, size):
        layers = range(first, min(first + size, count))
        recomputes_itself = config.ds_sequence_parallel_fpdt and len(layers) == 1
        groups.append(LayerGroup(layers, config.recomputes(first) and not recomputes_itself))
    return groups


def run_layers(
    layers: nn.ModuleList,
    groups: Sequence[LayerGroup],
    hidden: Tensor | Chunks,
    pasts: Sequence[Past | None],
    context: Context,
    takes_chunks: Callable[[nn.Module], bool],
) -> tuple[Tensor | Chunks, list[Past]]:
    """The last layer's output, and each layer's cache or `()`."""

    # `checkpoint` would save, and so offload, any tensor of a past that it found among its arguments.
    def run_group(indices: range, hidden: Tensor | Chunks) -> tuple[Tensor | Chunks, list[Past]]:
        presents = []
        for index in indices:
            hidden = as_chunks(hidden, context) if takes_chunks(layers[index]) else as_tensor(hidden)
            hidden, present = layers[index](hidden, layer_past=pasts[index], context=context)
            presents.append(present)
        return hidden, presents

    offloaded = OffloadedInputs(context.device) if context.config.offloads_layer_inputs else None
    all_presents = []
    for group in groups:
        if group.is_checkpointed and torch.is_grad_enabled():
            hidden = as_tensor(hidden)  # `checkpoint` cannot save chunks
            with offloaded.saving() if offloaded else nullcontext():
                hidden, presents = checkpoint(partial(run_group, group.layers), hidden, use_reentrant=False)
        else:
            hidden, presents = run_group(group.layers, hidden)
        all_presents += presents
    if offloaded:
        offloaded.finish()
    return hidden, all_presents
