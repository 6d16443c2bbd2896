"""--calculate-per-token-loss: a micro-batch's mean loss counts as much as it has targets."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.transfer import to_device
from megatron.parallel import launch
from megatron.parallel.group import Group


class TokenWeights:
    """Counts the targets of a batch's micro-batches. The last stage's loss is the one that the weights are for."""

    def __init__(self, count_targets: Callable[[Any], int], ranks: Group) -> None:
        self._count_targets, self._ranks = count_targets, ranks
        self._counts: list[int] = []

    def watch(self, batches: Sequence[Iterator[Any]], count: int, reads_ahead: bool) -> list[Iterator[Any]]:
        """The same micro-batches. Training needs the weights before its first backward pass, and so reads ahead."""
        counted = map(self._note, islice(batches[-1], count))
        return [*batches[:-1], iter(list(counted)) if reads_ahead else counted]

    def _note(self, micro_batch: Any) -> Any:
        self._counts.append(self._count_targets(micro_batch))
        return micro_batch

    def weights(self) -> Tensor:
        """One for each micro-batch that has been read. Their mean over all data-parallel ranks is 1."""
        counts = to_device(torch.tensor(self._counts, dtype=torch.float64, device="cpu"), launch.local_device())
        total = self._ranks.all_reduce(counts.sum())
        return (counts * (len(self._counts) * self._ranks.size) / total.clamp(min=1)).float()
