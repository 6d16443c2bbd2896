"""FPDT: runs a block of the model one chunk of the sequence at a time, in both directions.

Forward keeps no graph. Backward runs the block's own code again on each chunk, last first, and differentiates that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.execution import offload, replay
from megatron.execution.chunked_attention import ChunkedAttention, Pattern, zero_sums
from megatron.execution.chunks import Chunks, Contents, Pieces, new_link
from megatron.execution.offload import Tensors
from megatron.kernels.backends.base import accumulation_dtype


class ChunkKernel(NamedTuple):
    """One chunk's attention, as a `Kernel`. `known` is its output and logsumexp if they were kept."""

    attention: ChunkedAttention
    chunk: int
    known: Tensors = ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention.attend(self.chunk, self.known, query, key, value)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensors:
        results = self.known or self.attention.forward(self.chunk, query, key, value)
        return [tensor.clone() for tensor in results] if self.known or self.attention.keeps_outputs else results

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor) -> Tensors:
        return self.attention.backward(self.chunk, grad, query, (key, value), output, lse)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Code in which tokens meet only in one attention call. Callables take a chunk's number and hidden states."""

    run: Callable[[int, Tensor, ChunkKernel], Tensor]
    keys_and_values: Callable[[int, Tensor], Tensors]
    parameters: Sequence[Tensor]  # those that need a gradient
    pattern: Pattern
    looks_ahead: bool  # whether the mask may let a chunk see a later one; it must be the same on every rank
    keeps_attention: bool  # keep keys, values and outputs for backward, rather than compute them again
    returns_cache: bool
    offloads_attention: bool  # the keys, values and outputs, and their gradients


def run_in_chunks(plan: Plan, hidden: Chunks, past: Tensors) -> tuple[Chunks, Tensors]:
    """The block's output and, with `returns_cache`, the new keys and values. `past` is a key and a value, or empty."""
    if torch.is_grad_enabled():
        past = [tensor.clone() if tensor.is_inference() else tensor for tensor in past]
    inputs = hidden.link, *past, *plan.parameters
    needs_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    source = hidden.contents()
    target = Contents(source.values.like(), source.grads.like())
    link, *new = _Block.apply(plan, source, target, needs_backward, len(past), *inputs)
    return Chunks(link, lambda: target), new


class _Block(torch.autograd.Function):
    """It saves the past, and then for each chunk its input and, if those are kept, its key, value, output and lse."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        source: Contents,
        target: Contents,
        needs_backward: bool,
        past_count: int,
        link: Tensor,
        *rest: Tensor,
    ) -> Tensors:
        past, keeps_attention = rest[:past_count], needs_backward and plan.keeps_attention
        storage = offload.choose_storage(link.device, plan.offloads_attention)
        attention = ChunkedAttention(plan.pattern, storage, past, keeps_outputs=keeps_attention)
        if plan.looks_ahead:
            for index, chunk in enumerate(source.values.read()):
                attention.store(index, *plan.keys_and_values(index, chunk))

        saved = list(past)
        for index, chunk in enumerate(source.values.read()):
            target.values.put(index, plan.run(index, chunk, ChunkKernel(attention, index)))
            if needs_backward:
                saved.append(source.values.stored[index])
            if keeps_attention:
                saved += [*attention.keys[index], *attention.outputs[index]]
        results = [new_link(link.device)]
        if plan.returns_cache:
            keys, values = zip(*storage.fetch(attention.keys.values()), strict=True)
            results += [torch.cat(keys), torch.cat(values)]
        target.values.flush()
        storage.flush()

        ctx.plan, ctx.past_count, ctx.first_run = plan, past_count, replay.FirstRun(plan.parameters, link.device)
        ctx.input_grads, ctx.output_grads = source.grads, target.grads
        ctx.cache_lengths = [len(key) for key, _ in attention.keys.values()]
        ctx.result_kinds = [(result.shape, result.dtype) for result in results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[0] is None:  # only the cache has a gradient, so any of the output's is from an earlier backward pass
            ctx.output_grads.stored.clear()
        link, *cache_grads = (
            torch.zeros(shape, dtype=dtype, device=ctx.input_grads.device) if grad is None else grad
            for grad, (shape, dtype) in zip(grads, ctx.result_kinds, strict=True)
        )
        count = len(ctx.plan.pattern.visible)
        second_run = replay.SecondRun(ctx.first_run, 2 * count if ctx.plan.looks_ahead else count)
        saved, past_count = ctx.saved_tensors, ctx.past_count
        backward = _Backward(ctx.plan, second_run, saved[:past_count], saved[past_count:], ctx.input_grads)
        attention = backward.attention
        if any(ctx.needs_input_grad[6 : 6 + past_count]):
            attention.past_grads = zero_sums(*attention.past)
        # The gradients of a returned cache are the first terms of the chunks' key and value gradients.
        by_chunk = zip(*(whole.split(ctx.cache_lengths) for whole in cache_grads), strict=True)
        for index, pair in enumerate(by_chunk):
            attention.grads[index] = attention.storage.store(*(t.to(accumulation_dtype(t), copy=True) for t in pair))
        backward.run(ctx.output_grads)
        if not ctx.needs_input_grad[5]:
            ctx.input_grads.stored.clear()
        past_grads: Sequence[Tensor | None] = attention.past_grads or [None for _ in range(past_count)]
        return None, None, None, None, None, link, *past_grads, *second_run.parameter_grads()


class _Backward:
    def __init__(
        self, plan: Plan, second_run: replay.SecondRun, past: Tensors, saved: Tensors, input_grads: Pieces
    ) -> None:
        self.plan, self.second_run, self.input_grads = plan, second_run, input_grads
        storage = offload.choose_storage(input_grads.device, plan.offloads_attention)
        self.attention = ChunkedAttention(plan.pattern, storage, past)
        per_chunk = len(saved) // len(plan.pattern.visible)
        by_chunk = [saved[start : start + per_chunk] for start in range(0, len(saved), per_chunk)]
        self.inputs = input_grads.like(tensors[0] for tensors in by_chunk)
        self.outputs = [tensors[3:] for tensors in by_chunk]  # each is empty unless attention was kept
        if plan.keeps_attention:
            self.attention.keys = {index: tensors[1:3] for index, tensors in enumerate(by_chunk)}

    def run(self, output_grads: Pieces) -> None:
        if not self.plan.keeps_attention:
            self._recompute_keys()
        self._differentiate_chunks(output_grads)
        if self.plan.looks_ahead:
            self._differentiate_keys()
        self.attention.storage.flush()
        self.input_grads.flush()

    def _recompute_keys(self) -> None:
        for index, chunk in enumerate(self.inputs.read()):
            with self.second_run.autocast():
                self.attention.store(index, *self.plan.keys_and_values(index, chunk))

    def _differentiate_chunks(self, output_grads: Pieces) -> None:
        """The last chunk comes first, so that a chunk's keys have their gradient from all later queries."""
        order = range(len(self.outputs))[::-1]
        inputs, outputs = self.inputs.read(order), self.attention.storage.fetch(self.outputs[::-1])
        # If only the cache has a gradient, nothing has left one for the output.
        grads = output_grads.take(order) if output_grads.stored else [None for _ in order]
        for index, chunk, known, grad in zip(order, inputs, outputs, grads, strict=True):
            with torch.enable_grad(), self.second_run.autocast():
                leaf = chunk.detach().requires_grad_()
                result = self.plan.run(index, leaf, ChunkKernel(self.attention, index, known))
            grad_result = torch.zeros_like(result) if grad is None else grad
            self.input_grads.put(index, self.second_run.differentiate(leaf, [result], [grad_result], index == 0))
            if not self.plan.looks_ahead:
                del self.attention.keys[index]

    def _differentiate_keys(self) -> None:
        """What the keys and values have received from the queries of earlier chunks."""
        for index, (chunk, so_far) in enumerate(zip(self.inputs.read(), self.input_grads.take(), strict=True)):
            with torch.enable_grad(), self.second_run.autocast():
                leaf = chunk.detach().requires_grad_()
                pair = self.plan.keys_and_values(index, leaf)
            (grads,) = self.attention.storage.fetch([self.attention.grads.pop(index, ())])
            rest = self.second_run.differentiate(leaf, pair, grads or zero_sums(*pair), index == 0)
            self.input_grads.put(index, so_far + rest)
