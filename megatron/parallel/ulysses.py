"""Ulysses: before attention the ranks trade their parts of the sequence for shares of the heads, and then back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.parallel import collectives
from megatron.parallel.group import Group
from megatron.parallel.heads import Heads


class Ulysses:
    """The exchange for the heads of one TP rank. `lengths` always says how many tokens each rank of the group holds."""

    def __init__(self, group: Group, heads: Heads) -> None:
        self.group = group
        self.shares = heads.split(group.size)
        self.own = self.shares[group.rank]
        # For each rank, where its heads lie in our q, k and v.
        self._columns = [
            [_within(share.queries, heads.queries), *[_within(share.key_values, heads.key_values)] * 2]
            for share in self.shares
        ]

    def scatter_heads(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        """[our tokens, b, all heads, d] to [all tokens, b, our heads, d], in one message for each rank."""
        if self.group.size == 1:
            return query, key, value
        _, batch, _, size = query.shape
        counts = [[column.stop - column.start for column in columns] for columns in self._columns]
        own = sum(counts[self.group.rank])
        sent = [len(query) * batch * sum(count) for count in counts]
        received = [length * batch * own for length in lengths]
        message = _Pack.apply(self._columns, query, key, value)
        heads = collectives.all_to_all(message, self.group, sent, received).view(sum(lengths), batch, own, size)
        return heads.split(counts[self.group.rank], dim=2)

    def gather_heads(self, output: Tensor, lengths: Sequence[int]) -> Tensor:
        """[all tokens, b, our heads, d] to [our tokens, b, all heads, d]."""
        if self.group.size == 1:
            return output
        _, batch, own, size = output.shape
        tokens = lengths[self.group.rank]
        counts = [len(share.queries) for share in self.shares]
        sent = [length * batch * own for length in lengths]
        received = [tokens * batch * count for count in counts]
        parts = collectives.all_to_all(output.flatten(0, 2), self.group, sent, received).split(received)
        return torch.cat([part.view(tokens, batch, count, size) for part, count in zip(parts, counts, strict=True)], 2)


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _places(message: Tensor, shape: torch.Size, columns: list[list[slice]]) -> list[tuple[int, slice, Tensor]]:
    """For each rank and each of q, k and v: which it is, the heads that go, and their place in the message."""
    tokens, batch, _, size = shape
    places: list[tuple[int, slice, Tensor]] = []
    start = 0
    for heads in columns:
        counts = [span.stop - span.start for span in heads]
        part = message.narrow(0, start, tokens * batch * sum(counts))
        start += len(part)
        views = part.view(tokens, batch, sum(counts), size).split(counts, dim=2)
        places += zip(range(3), heads, views, strict=True)
    return places


class _Pack(torch.autograd.Function):
    """Lays out each rank's heads in turn. Autograd's own slices would each make a gradient of the full size."""

    @staticmethod
    def forward(ctx: Any, columns: list[list[slice]], *tensors: Tensor) -> Tensor:
        ctx.columns, ctx.shapes = columns, [tensor.shape for tensor in tensors]
        tokens, batch, _, size = ctx.shapes[0]
        heads = sum(span.stop - span.start for spans in columns for span in spans)
        message = tensors[0].new_empty(tokens * batch * heads, size)
        for index, span, place in _places(message, ctx.shapes[0], columns):
            place.copy_(tensors[index][:, :, span])
        return message

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.new_zeros(shape) for shape in ctx.shapes]
        # A K/V head that went to two ranks gets both their gradients.
        for index, span, place in _places(grad.contiguous(), ctx.shapes[0], ctx.columns):
            grads[index][:, :, span].add_(place)
        return None, *grads
