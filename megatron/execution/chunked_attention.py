"""FPDT's attention: one chunk of queries against each chunk of keys that it can see, merged by logsumexp."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.execution.heap import release_freed_memory
from megatron.execution.offload import Storage, Tensors
from megatron.kernels import Dropout, Mask, tiles
from megatron.kernels.attention import merge
from megatron.kernels.backends.base import accumulation_dtype
from megatron.kernels.bound import Kernel
from megatron.parallel.group import Group, spans
from megatron.parallel.heads import Heads, Run
from megatron.parallel.sequence.ring import attention_kernel

PAST = -1  # the cache counts as one more chunk of keys
# On the CPU, each pair of chunks leaves holes in the heap that stay resident. Pages that are given back have to be
# faulted in again, which costs little beside attention over this many pairs of a query and a key.
PAIRS_BETWEEN_RELEASES = 2**26


def visible_chunks(
    mask: Mask, chunks: Sequence[int], past: int, batch: int, device: torch.device
) -> list[dict[int, Mask]]:
    """For each chunk of queries, the chunks of keys that the mask does not rule out, each with its part of the mask."""
    key: tuple[int | str, ...] = ("chunks", past, *chunks)
    if key not in mask.plans:
        columns = dict(enumerate(spans([past, *chunks]), PAST))
        mask.plans[key] = [
            {
                index: block
                for index, keys in columns.items()
                if not tiles.hides_all(block := mask.block(queries, keys), batch, len(queries), len(keys), device)
            }
            for queries in spans(chunks)
        ]
    return mask.plans[key]


class Pattern(NamedTuple):
    """What a layer's attention computes, apart from its tensors."""

    visible: Sequence[dict[int, Mask]]
    heads: Heads
    scale: float
    dropout: Dropout | None
    backend: str
    chunk_lengths: Sequence[int]
    context_ranks: Group  # each holds only its blocks of a chunk


class ChunkedAttention:
    """One layer's keys and values in one direction. Backward must take the chunks last first.

    A chunk's keys then have all their gradient by the time its own turn comes, unless the mask looks ahead: what is
    still in `grads` at the end is the rest.
    """

    def __init__(self, pattern: Pattern, storage: Storage, past: Tensors, keeps_outputs: bool = False) -> None:
        self.pattern, self.storage, self.past, self.keeps_outputs = pattern, storage, past, keeps_outputs
        self.keys: dict[int, Tensors] = {}  # stored keys and values
        self.grads: dict[int, Tensors] = {}  # their gradients so far, in fp32, stored
        self.past_grads: Tensors = ()
        self.outputs: list[Tensors] = []  # with `keeps_outputs`, each chunk's output and logsumexp, stored
        self._pairs = 0  # since memory was last released

    def attend(self, index: int, known: Tensors, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Differentiable attention for one chunk. `known` is its output and logsumexp if they were kept, else empty."""
        return _Chunk.apply(self, index, known, query, key, value)

    def store(self, index: int, key: Tensor, value: Tensor) -> None:
        self.keys[index] = self.storage.store(_by_head(key), _by_head(value))

    def _keys_for(self, index: int, own: Tensors, with_grads: bool) -> Iterable[tuple[int, Tensors]]:
        """The chunks that are on the device come first, which gives the first stored one time to arrive."""
        visible = self.pattern.visible[index]
        self._pairs += len(visible) * own[0].size(0) ** 2 * own[0].size(1)
        if own[0].is_cpu and self._pairs >= PAIRS_BETWEEN_RELEASES:
            release_freed_memory()
            self._pairs = 0
        past = [tensor.to(own[0].dtype) for tensor in self.past]
        here = {other: tensors for other, tensors in ((index, own), (PAST, past)) if other in visible}
        away = [other for other in visible if other not in here]
        stored = ((*self.keys[other], *(self.grads.get(other, ()) if with_grads else ())) for other in away)
        return chain(here.items(), zip(away, self.storage.fetch(stored), strict=True))

    def _calls(self, index: int, other: int) -> Iterator[tuple[Run, Kernel]]:
        pattern = self.pattern
        mask, dropout = pattern.visible[index][other], pattern.dropout
        for run in pattern.heads.runs():
            kernel = attention_kernel(
                pattern.context_ranks,
                queries=pattern.chunk_lengths[index],
                keys=len(self.past[0]) if other == PAST else pattern.chunk_lengths[other],
                holds_all_keys=other == PAST,
                mask=mask.for_heads(run.heads),
                scale=pattern.scale,
                dropout=dropout and dropout.part(index, other, run.heads.start),
                backend=pattern.backend,
            )
            yield run, kernel

    def forward(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self.keys:
            self.store(index, key, value)
        query = _by_head(query)
        merged: dict[int, tuple[Tensor, Tensor]] = {}  # the output and logsumexp so far, by each run's first head
        for other, (keys, values) in self._keys_for(index, (key, value), with_grads=False):
            for run, kernel in self._calls(index, other):
                part, lse = kernel.forward(query[run.queries], keys[run.key_values], values[run.key_values])
                if run.heads.start in merged:
                    merge(*merged[run.heads.start], part, lse)
                else:
                    merged[run.heads.start] = part.to(accumulation_dtype(part)), lse
        output, lse = _join_runs(query, list(merged.values()))
        output = output.to(query.dtype, memory_format=torch.contiguous_format, copy=True)
        if self.keeps_outputs:
            self.outputs.append(self.storage.store(output, lse))
        return output, lse

    def backward(self, index: int, grad: Tensor, query: Tensor, own: Tensors, output: Tensor, lse: Tensor) -> Tensors:
        grad, query, output = map(_by_head, (grad, query, output))
        (grad_query,) = zero_sums(query)
        (own_grads,) = self.storage.fetch([self.grads.pop(index, ())])
        here = {index: own_grads or zero_sums(*own), PAST: self.past_grads}
        for other, (keys, values, *sums) in self._keys_for(index, own, with_grads=True):
            totals = here[other] if other in here else sums or zero_sums(keys, values)
            for run, kernel in self._calls(index, other):
                ours, theirs = run.queries, run.key_values
                inputs = grad[ours], query[ours], keys[theirs], values[theirs], output[ours], lse[ours]
                part, *parts = kernel.backward(*inputs)
                grad_query[ours].add_(part)
                for total, part in zip(totals, parts, strict=False):  # a past may need no gradient
                    total[theirs].add_(part)
            if other not in here:
                self.grads[other] = self.storage.store(*totals, into=self.grads.get(other, ()))
        return grad_query, *here[index]


class _Chunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: ChunkedAttention, index: int, known: Tensors, *tensors: Tensor) -> Tensor:
        output, lse = known or owner.forward(index, *tensors)
        ctx.owner, ctx.index = owner, index
        ctx.save_for_backward(*tensors, output, lse)
        return output.view_as(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        return None, None, None, *ctx.owner.backward(ctx.index, grad, query, (key, value), output, lse)


def _join_runs(query: Tensor, runs: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The output and logsumexp of all heads. There are no runs if the queries see nothing."""
    if not runs:
        (output,) = zero_sums(query)
        return output, output.new_full(query.shape[:3], -torch.inf)
    outputs, lses = zip(*runs, strict=True)
    return runs[0] if len(runs) == 1 else (torch.cat(outputs, 2), torch.cat(lses, 2))


def zero_sums(*tensors: Tensor) -> Tensors:
    return [torch.zeros_like(tensor, dtype=accumulation_dtype(tensor)) for tensor in tensors]


def _by_head(tensor: Tensor) -> Tensor:
    """A copy in the order that the CPU kernel wants, made once rather than for each pair of chunks.

    Unlike a slice of the fused projection, it does not keep the rest of that alive.
    """
    return tensor.movedim(0, 2).clone(memory_format=torch.contiguous_format).movedim(2, 0)
