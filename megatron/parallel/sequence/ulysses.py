"""Ulysses: before attention the ranks trade their parts of the sequence for shares of the heads, and then back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.bound import KernelForHeads
from megatron.parallel import collectives
from megatron.parallel.group import Group
from megatron.parallel.heads import Heads
from megatron.parallel.sequence.strategy import attend_in_runs


class Ulysses:
    """The `SequenceStrategy` for the heads of one TP rank, over a group of two ranks or more."""

    def __init__(self, group: Group, heads: Heads) -> None:
        self.group = group
        shares = heads.split(group.size)
        self.heads = shares[group.rank]
        self._whole = _Wave(group, heads, shares)
        self._waves = [self._whole]
        if all(len(share.queries) > 1 for share in shares):
            first, second = zip(*(share.split(2) for share in shares), strict=True)
            self._waves = [_Wave(group, heads, first), _Wave(group, heads, second, after=first)]

    def scatter(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        """[our tokens, b, all heads, d] to [all tokens, b, our heads, d], in one message for each rank."""
        (message,) = _pack([self._whole.columns], query, key, value)
        wait = self._whole.start_scatter(message, query.size(1), lengths)
        return wait()

    def gather(self, output: Tensor, lengths: Sequence[int]) -> Tensor:
        """[all tokens, b, our heads, d] to [our tokens, b, all heads, d]."""
        wait = self._whole.start_gather(output, lengths)
        return torch.cat(wait(), dim=2)

    def attend(
        self, kernel_for_heads: KernelForHeads, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]
    ) -> Tensor:
        """Half of the heads are on their way while the other half attend."""
        messages = _pack([wave.columns for wave in self._waves], query, key, value)
        scatters = [
            wave.start_scatter(message, query.size(1), lengths)
            for wave, message in zip(self._waves, messages, strict=True)
        ]
        gathers = []
        for wave, wait in zip(self._waves, scatters, strict=True):
            query, new_key, new_value = wait()
            if wave.continues:
                key, value = _after_last_head(key, new_key), _after_last_head(value, new_value)
            else:
                key, value = new_key, new_value
            output = attend_in_runs(kernel_for_heads, wave.runs, query, key, value)
            gathers.append(wave.start_gather(output, lengths))
        by_wave = [wait() for wait in gathers]
        return torch.cat([parts[rank] for rank in range(self.group.size) for parts in by_wave], dim=2)


class _Wave:
    """Some heads for each rank, which travel together. A K/V head that went in the wave before is not sent again."""

    def __init__(self, group: Group, heads: Heads, shares: Sequence[Heads], after: Sequence[Heads] = ()) -> None:
        key_values = [share.key_values for share in shares]
        for rank, earlier in enumerate(after):
            key_values[rank] = range(earlier.key_values.stop, key_values[rank].stop)
        self.group, self.runs = group, shares[group.rank].runs()
        self.continues = key_values[group.rank] != shares[group.rank].key_values
        # For each rank, where its heads lie in our q, k and v, and how many they are.
        self.columns = [
            [_within(share.queries, heads.queries), _within(new, heads.key_values), _within(new, heads.key_values)]
            for share, new in zip(shares, key_values, strict=True)
        ]
        self.counts = [[column.stop - column.start for column in columns] for columns in self.columns]

    def start_scatter(self, message: Tensor, batch: int, lengths: Sequence[int]) -> Callable[[], Sequence[Tensor]]:
        own = self.counts[self.group.rank]
        sent = [lengths[self.group.rank] * batch * sum(count) for count in self.counts]
        received = [length * batch * sum(own) for length in lengths]
        wait = collectives.start_all_to_all(message, self.group, sent, received)
        return lambda: wait().view(sum(lengths), batch, sum(own), message.size(1)).split(own, dim=2)

    def start_gather(self, output: Tensor, lengths: Sequence[int]) -> Callable[[], list[Tensor]]:
        """The result is each rank's heads of our tokens."""
        _, batch, own, size = output.shape
        tokens, counts = lengths[self.group.rank], [count[0] for count in self.counts]
        sent = [length * batch * own for length in lengths]
        received = [tokens * batch * count for count in counts]
        wait = collectives.start_all_to_all(output.flatten(0, 2), self.group, sent, received)
        return lambda: [
            part.view(tokens, batch, count, size) for part, count in zip(wait().split(received), counts, strict=True)
        ]


def _after_last_head(earlier: Tensor, new: Tensor) -> Tensor:
    return torch.cat([earlier[:, :, -1:], new], dim=2)


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _places(message: Tensor, tensors: Sequence[Tensor], columns: list[list[slice]]) -> list[tuple[Tensor, Tensor]]:
    """Views that pair the heads of q, k and v with their places in the message, which holds each rank's in turn."""
    tokens, batch, _, size = tensors[0].shape
    counts = [[span.stop - span.start for span in spans] for spans in columns]
    steps = [_even_step(spans) for spans in zip(*columns, strict=True)]
    if all(step is not None for step in steps):
        # One view takes all ranks' heads, so the number of copies does not grow with the number of ranks.
        places = message.view(len(columns), tokens, batch, sum(counts[0]), size).split(counts[0], dim=3)
        return [
            (_by_rank(tensor, first, step or 0, len(columns)), place)
            for tensor, first, step, place in zip(tensors, columns[0], steps, places, strict=True)
        ]
    pairs: list[tuple[Tensor, Tensor]] = []
    parts = message.split([tokens * batch * sum(own) for own in counts])
    for part, spans, own in zip(parts, columns, counts, strict=True):
        places = part.view(tokens, batch, sum(own), size).split(own, dim=2)
        pairs += [(tensor[:, :, span], place) for tensor, span, place in zip(tensors, spans, places, strict=True)]
    return pairs


def _even_step(spans: Sequence[slice]) -> int | None:
    """How far apart the ranks' heads start, if all have equally many, evenly spaced, and no two share one."""
    first, step = spans[0], spans[1].start - spans[0].start
    expected = [slice(first.start + rank * step, first.stop + rank * step) for rank in range(len(spans))]
    return step if list(spans) == expected and step >= first.stop - first.start else None


def _by_rank(tensor: Tensor, first: slice, step: int, ranks: int) -> Tensor:
    """[s, b, heads, d] as [ranks, s, b, a rank's heads, d]."""
    own = tensor[:, :, first]
    return own.as_strided((ranks, *own.shape), (step * tensor.stride(2), *own.stride()))


def _pack(waves: list[list[list[slice]]], *tensors: Tensor) -> Sequence[Tensor]:
    if not torch.compiler.is_compiling():
        return _Pack.apply(waves, *tensors)
    messages = []
    for columns in waves:
        by_rank = []
        for spans in columns:
            heads = [tensor[:, :, span] for tensor, span in zip(tensors, spans, strict=True)]
            by_rank.append(torch.cat(heads, dim=2).flatten(0, 2))
        messages.append(torch.cat(by_rank))
    return messages


class _Pack(torch.autograd.Function):
    """Lays out each rank's heads in turn, for each wave. Autograd's own slices would each make a full-size gradient."""

    @staticmethod
    def forward(ctx: Any, waves: list[list[list[slice]]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.waves, ctx.shapes = waves, [tensor.shape for tensor in tensors]
        tokens, batch, _, size = ctx.shapes[0]
        messages = []
        for columns in waves:
            heads = sum(span.stop - span.start for spans in columns for span in spans)
            messages.append(tensors[0].new_empty(tokens * batch * heads, size))
            for source, place in _places(messages[-1], tensors, columns):
                place.copy_(source)
        return tuple(messages)

    @staticmethod
    def backward(ctx: Any, *messages: Tensor) -> tuple[Tensor | None, ...]:
        # A K/V head that went to two ranks gets both their gradients.
        has_sums = sum(message.numel() for message in messages) > sum(shape.numel() for shape in ctx.shapes)
        allocate, write = (Tensor.new_zeros, Tensor.add_) if has_sums else (Tensor.new_empty, Tensor.copy_)
        grads = [allocate(messages[0], shape) for shape in ctx.shapes]
        for message, columns in zip(messages, ctx.waves, strict=True):
            for grad, place in _places(message.contiguous(), grads, columns):
                write(grad, place)
        return None, *grads
