"""Which samples a data-parallel rank reads. Each sampler yields the positions of one micro-batch at a time, forever."""

from collections.abc import Iterator
from itertools import count

import torch

from megatron.errors import UsageError


def in_order(size: int, consumed: int, micro_batch_size: int, rank: int, ranks: int) -> Iterator[list[int]]:
    """`single`: rank r takes the r-th micro-batch of each block. After the last sample comes the first."""
    for start in count(consumed + rank * micro_batch_size, ranks * micro_batch_size):
        yield [position % size for position in range(start, start + micro_batch_size)]


def reshuffled(
    size: int, consumed: int, micro_batch_size: int, rank: int, ranks: int, *, sharded: bool
) -> Iterator[list[int]]:
    """`cyclic`: a new permutation in each epoch, of the rank's own shard or of the whole dataset."""
    steps = size // (micro_batch_size * ranks)
    if not steps:
        raise UsageError(
            f"--dataloader-type cyclic needs --micro-batch-size {micro_batch_size} x {ranks} data-parallel ranks "
            f"samples, and the dataset has {size}; use --dataloader-type single"
        )
    share = steps * micro_batch_size

    def epoch(number: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(number)
        if sharded:
            order = rank * share + torch.randperm(share, generator=generator, device="cpu")
        else:
            whole = torch.randperm(size - size % micro_batch_size, generator=generator, device="cpu")
            order = whole[rank::ranks][:share]
        return order.reshape(steps, micro_batch_size)

    first, done = divmod(consumed // (micro_batch_size * ranks), steps)
    orders = (epoch(number)[done if number == first else 0 :].numpy() for number in count(first))
    return (positions.tolist() for order in orders for positions in order)
