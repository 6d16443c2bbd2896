"""FPDT: runs a block of the model one chunk of the sequence at a time, in both directions.

Forward keeps no graph. Backward runs the block's own code again on each chunk, last first, and differentiates that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.execution import offload, replay
from megatron.execution.chunked_attention import ChunkedAttention, Pattern, zero_sums
from megatron.execution.offload import Tensors
from megatron.kernels.backends.base import accumulation_dtype
from megatron.parallel.group import spans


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
    lengths: Sequence[int]  # of this rank's piece of each chunk
    pattern: Pattern
    looks_ahead: bool  # whether the mask may let a chunk see a later one; it must be the same on every rank
    keeps_attention: bool  # keep keys, values and outputs for backward, rather than compute them again
    returns_cache: bool
    offloads_inputs: bool
    offloads_chunks: bool


def run_in_chunks(plan: Plan, hidden: Tensor, past: Tensors) -> Tensors:
    """The block's output and, with `returns_cache`, the new keys and values. `past` is a key and a value, or empty."""
    if torch.is_grad_enabled():
        past = [tensor.clone() if tensor.is_inference() else tensor for tensor in past]
    inputs = hidden, *past, *plan.parameters
    needs_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    return _Chunks.apply(plan, needs_backward, len(past), *inputs)


class _Chunks(torch.autograd.Function):
    """It saves the past, and then for each chunk its input and, if those are kept, its key, value, output and lse."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, needs_backward: bool, past_count: int, hidden: Tensor, *rest: Tensor) -> Tensors:
        past, keeps_attention = rest[:past_count], needs_backward and plan.keeps_attention
        input_storage, storage = _storages(plan, hidden.device)
        attention = ChunkedAttention(plan.pattern, storage, past, keeps_outputs=keeps_attention)
        chunks = hidden.split(list(plan.lengths))
        if plan.looks_ahead:
            for index, chunk in enumerate(chunks):
                attention.store(index, *plan.keys_and_values(index, chunk))

        saved, output = list(past), None
        for index, (chunk, tokens) in enumerate(zip(chunks, spans(plan.lengths), strict=True)):
            if needs_backward:
                saved += input_storage.store(chunk)
            result = plan.run(index, chunk, ChunkKernel(attention, index))
            if output is None:
                output = result.new_empty(hidden.shape)  # autocast decides the dtype
            output[tokens.start : tokens.stop] = result
            if keeps_attention:
                saved += [*attention.keys[index], *attention.outputs[index]]
        assert output is not None
        results = [output]
        if plan.returns_cache:
            keys, values = zip(*storage.fetch(attention.keys.values()), strict=True)
            results += [torch.cat(keys), torch.cat(values)]
        input_storage.flush()
        storage.flush()

        device = hidden.device.type
        ctx.autocast = {"dtype": torch.get_autocast_dtype(device), "enabled": torch.is_autocast_enabled(device)}
        ctx.versions = replay.versions(plan.parameters)
        ctx.plan, ctx.past_count, ctx.dtype = plan, past_count, hidden.dtype
        ctx.cache_lengths = [len(key) for key, _ in attention.keys.values()]
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *cache_grads: Tensor) -> tuple[Tensor | None, ...]:
        replay.check_unchanged(ctx.plan.parameters, ctx.versions)
        saved, past_count = ctx.saved_tensors, ctx.past_count
        backward = _Backward(ctx.plan, saved[:past_count], saved[past_count:], grad, ctx.dtype, ctx.autocast)
        attention = backward.attention
        if any(ctx.needs_input_grad[4 : 4 + past_count]):
            attention.past_grads = zero_sums(*attention.past)
        # The gradients of a returned cache are the first terms of the chunks' key and value gradients.
        by_chunk = zip(*(whole.split(ctx.cache_lengths) for whole in cache_grads), strict=True)
        for index, pair in enumerate(by_chunk):
            attention.grads[index] = attention.storage.store(*(t.to(accumulation_dtype(t), copy=True) for t in pair))
        backward.run()
        past_grads: Sequence[Tensor | None] = attention.past_grads or [None for _ in range(past_count)]
        return None, None, None, backward.grad_hidden, *past_grads, *backward.sums


class _Backward:
    def __init__(
        self, plan: Plan, past: Tensors, saved: Tensors, grad: Tensor, dtype: torch.dtype, autocast: dict[str, Any]
    ) -> None:
        self.plan, self.autocast = plan, partial(torch.autocast, grad.device.type, cache_enabled=False, **autocast)
        self.input_storage, storage = _storages(plan, grad.device)
        self.attention = ChunkedAttention(plan.pattern, storage, past)
        per_chunk = len(saved) // len(plan.lengths)
        by_chunk = [saved[start : start + per_chunk] for start in range(0, len(saved), per_chunk)]
        self.inputs = [tensors[:1] for tensors in by_chunk]
        self.outputs = [tensors[3:] for tensors in by_chunk]  # each is empty unless attention was kept
        if plan.keeps_attention:
            self.attention.keys = {index: tensors[1:3] for index, tensors in enumerate(by_chunk)}
        self.grad_hidden = grad.new_zeros(grad.shape, dtype=dtype)
        self.output_grads = grad.split(list(plan.lengths))
        self.input_grads = self.grad_hidden.split(list(plan.lengths))
        self.sums = zero_sums(*plan.parameters)

    def run(self) -> None:
        if not self.plan.keeps_attention:
            self._recompute_keys()
        self._differentiate_chunks()
        if self.plan.looks_ahead:
            self._differentiate_keys()
        self.attention.storage.flush()

    def _recompute_keys(self) -> None:
        for index, (chunk,) in enumerate(self.input_storage.fetch(self.inputs)):
            with self.autocast():
                self.attention.store(index, *self.plan.keys_and_values(index, chunk))

    def _differentiate_chunks(self) -> None:
        """The last chunk comes first, so that a chunk's keys have their gradient from all later queries."""
        order = reversed(range(len(self.inputs)))
        inputs, outputs = self.input_storage.fetch(self.inputs[::-1]), self.attention.storage.fetch(self.outputs[::-1])
        for index, (chunk,), known in zip(order, inputs, outputs, strict=True):
            with torch.enable_grad(), self.autocast():
                leaf = chunk.detach().requires_grad_()
                result = self.plan.run(index, leaf, ChunkKernel(self.attention, index, known))
            self._differentiate(index, leaf, [result], [self.output_grads[index]])
            if not self.plan.looks_ahead:
                del self.attention.keys[index]

    def _differentiate_keys(self) -> None:
        """What the keys and values have received from the queries of earlier chunks."""
        for index, (chunk,) in enumerate(self.input_storage.fetch(self.inputs)):
            with torch.enable_grad(), self.autocast():
                leaf = chunk.detach().requires_grad_()
                pair = self.plan.keys_and_values(index, leaf)
            (grads,) = self.attention.storage.fetch([self.attention.grads.pop(index, ())])
            self._differentiate(index, leaf, pair, grads or zero_sums(*pair))

    def _differentiate(self, index: int, leaf: Tensor, results: Tensors, grads: Tensors) -> None:
        """`backward()` would hand the parameters a gradient for each chunk, and ZeRO accepts only one."""
        inputs = [leaf, *self.plan.parameters]
        if index == 0:
            replay.check_leaves(results, inputs)
        with replay.without_hooks(self.plan.parameters):
            parts = torch.autograd.grad(results, inputs, grads, allow_unused=True)
        for total, part in zip([self.input_grads[index], *self.sums], parts, strict=True):
            if part is not None:
                total += part


def _storages(plan: Plan, device: torch.device) -> tuple[offload.Storage, offload.Storage]:
    return offload.choose_storage(device, plan.offloads_inputs), offload.choose_storage(device, plan.offloads_chunks)
