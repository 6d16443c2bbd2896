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
from megatron.execution.offload import Bundle
from megatron.kernels.backends.base import accumulation_dtype


class Attend(NamedTuple):
    """One chunk's attention, as a `Kernel`. `known` is its output and logsumexp if they were kept."""

    attention: ChunkedAttention
    chunk: int
    known: Bundle = ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention.attend(self.chunk, self.known, query, key, value)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Bundle:
        results = self.known or self.attention.forward(self.chunk, query, key, value)
        return [tensor.clone() for tensor in results] if self.known or self.attention.keeps_outputs else results

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor) -> Bundle:
        return self.attention.backward(self.chunk, grad, query, (key, value), output, lse)


@dataclass(frozen=True, kw_only=True)
class Block:
    """Code in which tokens meet only in one attention call. Callables take a chunk's number and hidden states."""

    run: Callable[[int, Tensor, Attend], Tensor]
    keys_and_values: Callable[[int, Tensor], Bundle]
    parameters: Sequence[Tensor]  # those that need a gradient
    lengths: Sequence[int]  # of this rank's piece of each chunk
    pattern: Pattern
    looks_ahead: bool  # whether the mask may let a chunk see a later one; it must be the same on every rank
    keeps_attention: bool  # keep keys, values and outputs for backward, rather than compute them again
    returns_cache: bool
    parks_inputs: bool
    parks_chunks: bool


def run_in_chunks(block: Block, hidden: Tensor, past: Bundle) -> Bundle:
    """The block's output and, with `returns_cache`, the new keys and values. `past` is a key and a value, or empty."""
    past = [tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor for tensor in past]
    inputs = hidden, *past, *block.parameters
    return _Chunks.apply(block, torch.is_grad_enabled() and any(t.requires_grad for t in inputs), len(past), *inputs)


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, saves: bool, cached: int, hidden: Tensor, *rest: Tensor) -> Bundle:
        past, keeps = rest[:cached], saves and block.keeps_attention
        input_shelf, shelf = _shelves(block, hidden.device)
        attention = ChunkedAttention(block.pattern, shelf, past, keeps_outputs=keeps)
        chunks = hidden.split(list(block.lengths))
        for index, chunk in enumerate(chunks) if block.looks_ahead else ():
            attention.store(index, *block.keys_and_values(index, chunk))

        saved, output, start = list(past), None, 0
        for index, chunk in enumerate(chunks):
            saved += input_shelf.park(chunk) if saves else ()
            result = block.run(index, chunk, Attend(attention, index))
            output = result.new_empty(hidden.shape) if output is None else output
            output[start : (start := start + len(result))] = result
            saved += (*attention.keys[index], *attention.outputs[index]) if keeps else ()
        assert output is not None
        cache = zip(*shelf.fetch(attention.keys.values()), strict=True) if block.returns_cache else ()
        results = output, *map(torch.cat, cache)
        input_shelf.flush()
        shelf.flush()

        device = hidden.device.type
        ctx.autocast = {"dtype": torch.get_autocast_dtype(device), "enabled": torch.is_autocast_enabled(device)}
        ctx.versions = replay.versions(block.parameters)
        ctx.block, ctx.cached, ctx.dtype = block, cached, hidden.dtype
        ctx.cache_lengths = [len(key) for key, _ in attention.keys.values()]
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *cache_grads: Tensor) -> tuple[Tensor | None, ...]:
        replay.check_unchanged(ctx.block.parameters, ctx.versions)
        saved, cached = ctx.saved_tensors, ctx.cached
        backward = _Backward(ctx.block, saved[:cached], saved[cached:], grad, ctx.dtype, ctx.autocast)
        attention = backward.attention
        if any(ctx.needs_input_grad[4 : 4 + cached]):
            attention.past_grads = zero_sums(*attention.past)
        for index, pair in enumerate(zip(*(whole.split(ctx.cache_lengths) for whole in cache_grads), strict=True)):
            attention.grads[index] = attention.shelf.park(*(t.to(accumulation_dtype(t), copy=True) for t in pair))
        backward.run()
        past_grads: Sequence[Tensor | None] = attention.past_grads or [None for _ in range(cached)]
        return None, None, None, backward.grad_hidden, *past_grads, *backward.sums


class _Backward:
    def __init__(
        self, block: Block, past: Bundle, saved: Bundle, grad: Tensor, dtype: torch.dtype, autocast: dict[str, Any]
    ) -> None:
        self.block, self.autocast = block, partial(torch.autocast, grad.device.type, cache_enabled=False, **autocast)
        self.input_shelf, shelf = _shelves(block, grad.device)
        self.attention = ChunkedAttention(block.pattern, shelf, past)
        step = len(saved) // len(block.lengths)
        rows = [saved[start : start + step] for start in range(0, len(saved), step)]
        self.inputs, self.outputs = [row[:1] for row in rows], [row[3:] for row in rows]
        if block.keeps_attention:
            self.attention.keys = {index: row[1:3] for index, row in enumerate(rows)}
        self.grad_hidden = grad.new_zeros(grad.shape, dtype=dtype)
        self.grads, self.targets = (whole.split(list(block.lengths)) for whole in (grad, self.grad_hidden))
        self.sums = zero_sums(*block.parameters)

    def run(self) -> None:
        block, attention, shelf = self.block, self.attention, self.attention.shelf
        for index, (chunk,) in enumerate(self.input_shelf.fetch(self.inputs) if not attention.keys else ()):
            with self.autocast():
                attention.store(index, *block.keys_and_values(index, chunk))

        order = range(len(self.inputs))[::-1]
        inputs, outputs = self.input_shelf.fetch(self.inputs[::-1]), shelf.fetch(self.outputs[::-1])
        for index, (chunk,), known in zip(order, inputs, outputs, strict=True):
            with torch.enable_grad(), self.autocast():
                leaf = chunk.detach().requires_grad_()
                result = block.run(index, leaf, Attend(attention, index, known))
            self._differentiate(index, leaf, [result], [self.grads[index]])
            if not block.looks_ahead:
                del attention.keys[index]

        for index, (chunk,) in enumerate(self.input_shelf.fetch(self.inputs) if block.looks_ahead else ()):
            with torch.enable_grad(), self.autocast():
                leaf = chunk.detach().requires_grad_()
                pair = block.keys_and_values(index, leaf)
            (rest,) = shelf.fetch([attention.grads.pop(index, ())])
            self._differentiate(index, leaf, pair, rest or zero_sums(*pair))
        shelf.flush()

    def _differentiate(self, index: int, leaf: Tensor, results: Bundle, grads: Bundle) -> None:
        """`backward()` would hand the parameters a gradient for each chunk, and ZeRO accepts only one."""
        inputs = [leaf, *self.block.parameters]
        if index == 0:
            replay.check_leaves(results, inputs)
        with replay.without_hooks(self.block.parameters):
            parts = torch.autograd.grad(results, inputs, grads, allow_unused=True)
        for total, part in zip([self.targets[index], *self.sums], parts, strict=True):
            if part is not None:
                total += part


def _shelves(block: Block, device: torch.device) -> tuple[offload.Shelf, offload.Shelf]:
    return offload.shelf(device, block.parks_inputs), offload.shelf(device, block.parks_chunks)
