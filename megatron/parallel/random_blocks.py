"""Draws normal values in blocks that each have a seed, so that threads can draw them in any order."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from megatron.parallel import launch

_FEWEST_FOR_THREADS = 2**20  # values; fewer are drawn before threads would pay off
_MOST_THREADS = 16  # the one thread that stores the blocks cannot keep up with more


@dataclass(frozen=True)
class Block:
    seed: int
    rows: int
    columns: int
    std: float

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def draw(self, buffer: Tensor) -> Tensor:
        values = buffer[: self.size].view(self.rows, self.columns)
        return values.normal_(0, self.std, generator=torch.Generator().manual_seed(self.seed))


def draw_blocks(blocks: Sequence[Block]) -> Iterator[Tensor]:
    """Their values in order, in fp32 on the CPU. Each lasts until the next is asked for, and its memory is used again.

    The threads do nothing but draw: they have neither the caller's GPU and stream nor its autograd mode.
    """
    sizes = [block.size for block in blocks]
    threads = min(launch.own_cores(), len(blocks), _MOST_THREADS) if sum(sizes) >= _FEWEST_FOR_THREADS else 1
    if threads == 1:
        buffer = _buffer(max(sizes, default=0))
        for block in blocks:
            yield block.draw(buffer)
        return
    with torch.inference_mode(False):
        buffers = [_buffer(max(sizes)) for _ in range(threads + 2)]
    with ThreadPoolExecutor(threads, "initial-weights") as pool:
        pending: deque[Future[Tensor]] = deque()
        for block, buffer in zip(blocks, cycle(buffers)):
            if len(pending) == len(buffers):
                yield pending.popleft().result()
            pending.append(pool.submit(block.draw, buffer))
        while pending:
            yield pending.popleft().result()


def _buffer(size: int) -> Tensor:
    # The type and the device are spelled out, since ZeRO-3's constructor changes the defaults of both.
    return torch.empty(size, dtype=torch.float32, device="cpu")
