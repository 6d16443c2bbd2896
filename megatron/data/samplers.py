"""Which samples a data-parallel rank reads. Each sampler yields the positions of one micro-batch at a time, forever."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count

import numpy as np
import torch

from megatron.errors import UsageError


def in_order(size: int, consumed: int, micro_batch_size: int, rank: int, ranks: int) -> Iterator[list[int]]:
    """`single`: rank r takes the r-th micro-batch of each block. After the last sample comes the first."""
    for start in count(consumed + rank * micro_batch_size, ranks * micro_batch_size):
        yield [position % size for position in range(start, start + micro_batch_size)]


def reshuffled(
    size: int,
    consumed: int,
    micro_batch_size: int,
    rank: int,
    ranks: int,
    *,
    sharded: bool,
    shuffled_for: Sequence[int] | None = None,
) -> Iterator[list[int]]:
    """`cyclic`: a new permutation in each epoch, of each rank's own shard or of the whole dataset.

    That order depends on the micro-batch size and the number of ranks. A resumed run gives those that it began with
    as `shuffled_for`, and its present ranks take turns at that order.
    """
    first_size, first_ranks = shuffled_for or (micro_batch_size, ranks)
    steps = size // (first_size * first_ranks)
    if not steps:
        raise UsageError(
            f"--dataloader-type cyclic needs --micro-batch-size {first_size} x {first_ranks} data-parallel ranks "
            f"samples, and the dataset has {size}; use --dataloader-type single"
        )
    share = steps * first_size

    @lru_cache(1)
    def permutation(epoch: int) -> np.ndarray:
        length = share if sharded else size - size % first_size
        return torch.randperm(length, generator=torch.Generator().manual_seed(epoch), device="cpu").numpy()

    def sample_at(position: int) -> int:
        epoch, within = divmod(position, share * first_ranks)
        micro_batch, row = divmod(within, first_size)
        step, owner = divmod(micro_batch, first_ranks)
        place = step * first_size + row  # among the owner's samples of this epoch
        if sharded:
            return owner * share + int(permutation(epoch)[place])
        return int(permutation(epoch)[place * first_ranks + owner])

    starts = count(consumed + rank * micro_batch_size, ranks * micro_batch_size)
    return ([sample_at(start + row) for row in range(micro_batch_size)] for start in starts)
