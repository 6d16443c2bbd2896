"""Hands a layer, or attention alone, to FPDT."""

from typing import Any

import torch
from torch import Tensor

from megatron.execution import fpdt
from megatron.execution.chunked_attention import Pattern, visible_chunks
from megatron.kernels import backends
from megatron.kernels.dropout import seeded
from megatron.model import cache
from megatron.model.cache import Past
from megatron.model.context import Context


def run_in_chunks(
    module: Any, attention: Any, hidden: Tensor, past: Past | None, context: Context
) -> tuple[Tensor, Past]:
    """What `module.forward` returns. `attention` is the module's `ParallelAttention`."""
    config, number, batch = context.config, module.layer_number, hidden.size(1)
    backends.require(config.attention_backend, hidden.device, head_size=config.kv_channels)
    heads = attention.ulysses.own
    known = cache.earlier(past, context.inference_params, number, (batch, len(heads.key_values), config.kv_channels))
    chunks = [sum(pieces) for pieces in context.sp_cut.pieces]
    visible = visible_chunks(
        context.mask.with_window(attention.window), chunks, context.past_length, batch, hidden.device
    )
    # Modules that a user has added, such as an adapter's dropout, must draw the same numbers when a chunk runs again.
    seed = int(torch.randint(2**62, (), device="cpu")) if module.training else 0
    device = hidden.device

    def run(index: int, chunk: Tensor, attend: fpdt.Attend) -> Tensor:
        with seeded(seed + index, device):
            return module.forward(chunk, context=context.chunk(index, attend))[0]

    def keys_and_values(index: int, chunk: Tensor) -> Past:
        with seeded(seed + index, device):
            return module.project(chunk, context.chunk(index))[1:]

    block = fpdt.Block(
        run=run,
        keys_and_values=keys_and_values,
        # Asking for each by name is what makes ZeRO-3 hold them for the whole module, in both directions.
        parameters=[module.get_parameter(name) for name, found in module.named_parameters() if found.requires_grad],
        lengths=context.hidden_pieces,
        pattern=Pattern(
            visible, heads, config.score_scale, context.attention_dropout(number, "scores"), config.attention_backend
        ),
        looks_ahead=not context.mask.causal,
        keeps_attention=not attention.is_recomputed,
        returns_cache=context.get_present or context.inference_params is not None,
        parks_inputs=config.parks_layer_inputs,
        parks_chunks=config.ds_sequence_parallel_fpdt_offloading,
    )
    output, *new = fpdt.run_in_chunks(block, hidden, [tensor.to(hidden.device) for tensor in known])
    present = attention.remember(*new, past, context) if new else ()
    return output, present if context.get_present else ()
