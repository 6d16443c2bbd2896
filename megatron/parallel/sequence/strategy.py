"""The interface of a sequence strategy, and the strategy of a rank that holds the whole sequence."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from megatron.kernels.bound import KernelForHeads
from megatron.parallel.heads import Heads, Run


class SequenceStrategy(Protocol):
    """How the ranks that share a sequence attend over all of it.

    Queries, keys, values and outputs are [this rank's tokens, b, this TP rank's heads, d], and `lengths` says how many
    tokens each of the ranks holds.
    """

    heads: Heads  # those that this rank attends with, and whose keys and values it caches

    def attend(
        self, kernel_for_heads: KernelForHeads, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]
    ) -> Tensor:
        """The same result as `scatter`, the kernel and `gather`, but it may overlap the three."""

    def scatter(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        """To [all tokens, b, `heads`, d]. The cache and FPDT keep keys and values in this form."""

    def gather(self, output: Tensor, lengths: Sequence[int]) -> Tensor:
        """The inverse of `scatter`, for the attention output."""


class Local:
    """This rank holds every token, so nothing is exchanged."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self._runs = heads, heads.runs()

    def attend(
        self, kernel_for_heads: KernelForHeads, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]
    ) -> Tensor:
        return attend_in_runs(kernel_for_heads, self._runs, query, key, value)

    def scatter(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        return query, key, value

    def gather(self, output: Tensor, lengths: Sequence[int]) -> Tensor:
        return output


def attend_in_runs(
    kernel_for_heads: KernelForHeads, runs: Sequence[Run], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """One kernel call for each run of heads."""
    if len(runs) == 1:
        return kernel_for_heads(runs[0].heads)(query, key, value)
    outputs = [
        kernel_for_heads(run.heads)(query[run.queries], key[run.key_values], value[run.key_values]) for run in runs
    ]
    return torch.cat(outputs, dim=2)
