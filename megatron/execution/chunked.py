"""Runs a block as FPDT does: the steps see one chunk at a time, and attention gets a kernel that spans the chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from megatron.execution import cache, fpdt, replay
from megatron.execution.chunked_attention import Pattern, visible_chunks
from megatron.execution.chunks import Chunks, as_chunks, as_tensor
from megatron.execution.context import Context, Past
from megatron.execution.steps import Block, Execution, run_plainly
from megatron.kernels import backends
from megatron.kernels.bound import Kernel
from megatron.kernels.dropout import seeded
from megatron.parallel.sequence.ring import all_tokens


@dataclass(frozen=True)
class RunInChunks:
    run_chunk: Execution
    keeps_attention: bool  # keep the keys, values and attention outputs for backward, rather than compute them again

    def __call__(self, block: Block, hidden: Tensor, context: Context, past: Past | None) -> tuple[Tensor, Past]:
        output, present = self.on_chunks(block, as_chunks(hidden, context), context, past)
        return as_tensor(output), present

    def on_chunks(self, block: Block, hidden: Chunks, context: Context, past: Past | None) -> tuple[Chunks, Past]:
        config, batch, device = context.config, hidden.contents().values.stored[0].size(1), hidden.link.device
        backends.require(config.attention_backend, device, head_size=config.kv_channels)
        pattern = _attention_pattern(block, context, batch, device)
        token_shape = batch, len(pattern.heads.key_values), config.kv_channels
        earlier = cache.earlier(past, context.inference_params, block.layer_number, token_shape)
        # A user's own modules, such as an adapter's dropout, must draw the same numbers when a chunk runs again.
        seed = int(torch.randint(2**62, (), device="cpu")) if block.training else 0

        def run(index: int, chunk: Tensor, kernel: Kernel, execution: Execution = self.run_chunk) -> Tensor:
            chunk_context = replace(context.chunk(index), kernel_for_heads=lambda _: kernel)
            with seeded(seed + index, device):
                return execution(block, chunk, chunk_context, None)[0]

        def keys_and_values(index: int, chunk: Tensor) -> Past:
            try:
                run(index, chunk, _StopAtKeys(), run_plainly)
            except _KeysReached as reached:
                return reached.args
            raise RuntimeError(f"{type(block).__name__} did not call the attention kernel, so FPDT cannot run it")

        plan = fpdt.Plan(
            run=run,
            keys_and_values=keys_and_values,
            parameters=replay.trained_parameters(block),
            pattern=pattern,
            looks_ahead=not context.mask.causal,
            keeps_attention=self.keeps_attention,
            returns_cache=context.get_present or context.inference_params is not None,
            offloads_attention=config.ds_sequence_parallel_fpdt_offloading,
        )
        output, new = fpdt.run_in_chunks(plan, hidden, [tensor.to(device) for tensor in earlier])
        if not plan.returns_cache:
            return output, ()
        key, value = (all_tokens(part, context.mesh.cp_group, pattern.chunk_lengths) for part in new)
        present = cache.append(past, key, value, context, block.layer_number)
        return output, present if context.get_present else ()


def _attention_pattern(block: Block, context: Context, batch: int, device: torch.device) -> Pattern:
    settings = block.attention_settings()
    chunk_lengths = [sum(pieces) for pieces in context.sp_cut.pieces]
    mask = context.mask.with_window(settings.window)
    return Pattern(
        visible=visible_chunks(mask, chunk_lengths, context.past_length, batch, device),
        heads=settings.heads,
        scale=settings.scale,
        dropout=context.attention_dropout(block.layer_number, "scores"),
        backend=context.config.attention_backend,
        chunk_lengths=chunk_lengths,
        context_ranks=context.mesh.cp_group,
    )


class _KeysReached(Exception):
    """Its arguments are the key and the value."""


class _StopAtKeys:
    """A kernel that ends the steps where they reach it.

    The keys are then exactly those that attention would get, whatever a subclass or a hook has done to them.
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> NoReturn:
        raise _KeysReached(key, value)

    forward = __call__

    def backward(self, *tensors: Tensor, **named: Tensor) -> Sequence[Tensor]:
        raise AssertionError("no attention has run")
