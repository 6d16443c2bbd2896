"""The means of a batch's losses over its micro-batches and the data-parallel ranks."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.parallel import launch
from megatron.parallel.group import Group
from megatron.training.balance import BatchBalance
from megatron.training.task import Loss


class MeanLosses:
    """The mean loss sets off for the host at once. It has arrived by the time that a step has read its norm."""

    def __init__(self, results: Sequence[Loss], ranks: Group, balance: BatchBalance) -> None:
        self._ranks, self._balance, self._micro_batches = ranks, balance, len(results)
        device = launch.local_device()
        self._named = [(name, value) for _, named in results for name, value in named.items()]
        own = torch.stack([loss.to(device).double().reshape(()) for loss, _ in results]).mean()
        sums = torch.stack([own / ranks.size, own.new_full((), len(self._named))])
        if len(for_experts := balance.sums()):
            sums = torch.cat([sums, for_experts])
        sums = ranks.all_reduce(sums)
        self._sums = sums.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if sums.is_cuda else None

    def read(self) -> tuple[float, dict[str, float]]:
        """The mean loss, and the means of those that the task named."""
        loss, named_on_all_ranks = self._arrived()[:2].tolist()
        return loss, self._named_means() if named_on_all_ranks else {}

    def expert_figures(self) -> dict[str, float]:
        return self._balance.figures(self._arrived()[2:], self._micro_batches)

    def _arrived(self) -> Tensor:
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return self._sums

    def _named_means(self) -> dict[str, float]:
        """A script may name a loss in only some micro-batches, so the ranks must exchange the names too."""
        by_name = defaultdict(list)
        for named in self._ranks.gather_objects([(name, float(value)) for name, value in self._named]):
            for name, value in named:
                by_name[name].append(value)
        return {name: sum(values) / len(values) for name, values in by_name.items()}
