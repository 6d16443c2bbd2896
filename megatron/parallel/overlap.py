"""TP's collectives, each travelling while a matrix product runs. Nothing here is differentiable.

Activations are [s, b, features], and `lengths` are the numbers of tokens that the ranks hold under Megatron's sequence
parallelism. Results that are made in pieces are written into slices of one tensor. A compiled graph cannot write into
its tensors, so it concatenates the pieces and leaves their place in memory to the compiler.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron.kernels.linear import batched_linear, linear, linear_into
from megatron.parallel import functional
from megatron.parallel.group import Group, even_lengths

Lengths = Sequence[int] | None
Wait = Callable[[], Tensor]  # gives a collective's result; call it exactly once


def start_gather(part: Tensor, group: Group, lengths: Sequence[int]) -> Wait:
    """The ranks' parts end to end."""
    longest = max(lengths)
    in_flight = group.start_all_gather(_padded(part, [len(part)], longest))

    def wait() -> Tensor:
        whole = functional.wait(in_flight)
        if min(lengths) == longest:
            return whole
        return torch.cat([whole.narrow(0, rank * longest, length) for rank, length in enumerate(lengths)])

    return wait


def start_reduction(partial: Tensor, group: Group, lengths: Lengths) -> Wait:
    """The sum over the ranks, or with `lengths` this rank's part of it. `partial` may be overwritten."""
    if lengths:
        in_flight = functional.reduce_scatter(_padded(partial, lengths, max(lengths)), group.name, group.size)
        return lambda: _first_tokens(functional.wait(in_flight), lengths[group.rank])
    if torch.compiler.is_compiling():
        in_flight = functional.all_reduce(partial, group.name)
    else:
        in_flight = functional.all_reduce_in_place(partial.contiguous(), group.name)
    return lambda: functional.wait(in_flight)


def gather_and_multiply(
    part: Tensor, weight: Tensor, bias: Tensor | None, group: Group, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The product for all ranks' tokens, and those tokens. Ours are multiplied while the others travel."""
    start = sum(lengths[: group.rank])
    stop = start + lengths[group.rank]
    wait = start_gather(part, group, lengths)
    if torch.compiler.is_compiling():
        own = linear(part, weight, bias)
        whole = wait()
        return torch.cat([linear(whole[:start], weight, bias), own, linear(whole[stop:], weight, bias)]), whole

    product = part.new_empty(sum(lengths), part.size(1), len(weight))
    linear_into(product[start:stop], part, weight, bias)
    whole = wait()
    linear_into(product[:start], whole[:start], weight, bias)
    linear_into(product[stop:], whole[stop:], weight, bias)
    return product, whole


def multiply_and_reduce(features: Tensor, weight: Tensor, group: Group, lengths: Lengths) -> Tensor:
    """The sum of the ranks' products, or with `lengths` this rank's part of it.

    The first half of the tokens travels while the second is multiplied.
    """
    if (max(lengths) if lengths else len(features)) < 2:  # as in a decoding step
        return start_reduction(linear(features, weight), group, lengths)()
    if lengths:
        return _reduce_scatter_halves(features, weight, group, lengths)
    return _all_reduce_halves(features, weight, group)


def _all_reduce_halves(features: Tensor, weight: Tensor, group: Group) -> Tensor:
    sizes = even_lengths(len(features), 2)
    if torch.compiler.is_compiling():
        in_flight = [functional.all_reduce(linear(half, weight), group.name) for half in features.split(sizes)]
        return torch.cat([functional.wait(half) for half in in_flight])

    total = features.new_empty(len(features), features.size(1), len(weight))
    for target, half in zip(total.split(sizes), features.split(sizes), strict=True):
        linear_into(target, half, weight)
        functional.all_reduce_in_place(target, group.name)
    return functional.wait(total)


def _reduce_scatter_halves(features: Tensor, weight: Tensor, group: Group, lengths: Sequence[int]) -> Tensor:
    """A half holds half of every rank's tokens, so that all ranks' links carry it."""
    longest = max(lengths)
    sizes = even_lengths(longest, 2)
    halves = _padded(features, lengths, longest).unflatten(0, (group.size, longest)).split(sizes, dim=1)

    def multiply(half: Tensor) -> Tensor:
        """[ranks, tokens, b, features] to [ranks x tokens, b, h]."""
        return batched_linear(half.flatten(1, 2), weight).view(group.size * half.size(1), half.size(2), len(weight))

    if torch.compiler.is_compiling():
        in_flight = [functional.reduce_scatter(multiply(half), group.name, group.size) for half in halves]
        return _first_tokens(torch.cat([functional.wait(half) for half in in_flight]), lengths[group.rank])

    total = features.new_empty(longest, features.size(1), len(weight))
    for target, half in zip(total.split(sizes), halves, strict=True):
        functional.reduce_scatter_into(target, multiply(half), group.name, group.size)
    return _first_tokens(functional.wait(total), lengths[group.rank])


def _padded(parts: Tensor, lengths: Sequence[int], longest: int) -> Tensor:
    """Parts that lie end to end, each filled up with zeros: a collective takes only equal ones."""
    if min(lengths) == longest:
        return parts
    pieces = []
    for part in parts.split(list(lengths)):
        pieces += [part, part.new_zeros(longest - len(part), *part.shape[1:])]
    return torch.cat(pieces)


def _first_tokens(padded: Tensor, length: int) -> Tensor:
    return padded if len(padded) == length else padded[:length]
