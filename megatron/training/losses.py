"""The means of a batch's losses over its micro-batches and the data-parallel ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megatron.parallel import launch
from megatron.parallel.group import Group
from megatron.training.task import Loss


class MeanLosses:
    """The mean loss sets off for the host at once. It has arrived by the time that a step has read its norm."""

    def __init__(self, results: Sequence[Loss], ranks: Group, figures: Mapping[str, Tensor]) -> None:
        """`figures` are scalars of the whole batch, which travel to the host with the loss."""
        self._ranks, self._figure_names = ranks, list(figures)
        device = launch.local_device()
        self._named = [(name, value) for _, named in results for name, value in named.items()]
        own = torch.stack([loss.to(device).double().reshape(()) for loss, _ in results]).mean()
        sums = ranks.all_reduce(torch.stack([own / ranks.size, own.new_full((), len(self._named))]))
        if figures:
            sums = torch.cat([sums, torch.stack(list(figures.values()))])
        self._sums = sums.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if sums.is_cuda else None

    def read(self) -> tuple[float, dict[str, float]]:
        """The mean loss, and the means of those that the task named."""
        loss, named_on_all_ranks = self._arrived()[:2]
        return loss, self._named_means() if named_on_all_ranks else {}

    def figures(self) -> dict[str, float]:
        return dict(zip(self._figure_names, self._arrived()[2:], strict=True))

    def _arrived(self) -> list[float]:
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return self._sums.tolist()

    def _named_means(self) -> dict[str, float]:
        """A script may name a loss in only some micro-batches, so the ranks must exchange the names too."""
        by_name = defaultdict(list)
        for named in self._ranks.gather_objects([(name, float(value)) for name, value in self._named]):
            for name, value in named:
                by_name[name].append(value)
        return {name: sum(values) / len(values) for name, values in by_name.items()}
