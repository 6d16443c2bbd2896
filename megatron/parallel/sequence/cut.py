"""Which tokens of a sequence each rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.parallel.group import even_lengths


class Cut(NamedTuple):
    """The sequence is chunks end to end, each chunk is pieces end to end, and rank r holds piece r of every chunk.

    Without FPDT there is one chunk. Tensors have the sequence along dimension 0.
    """

    pieces: Sequence[Sequence[int]]  # their lengths, by chunk and then by rank

    @classmethod
    def even(cls, chunks: Sequence[int], ranks: int) -> "Cut":
        return cls([even_lengths(chunk, ranks) for chunk in chunks])

    @property
    def lengths(self) -> list[int]:
        """Of each rank's part."""
        return [sum(pieces) for pieces in zip(*self.pieces, strict=True)]

    def held_by(self, rank: int) -> list[int]:
        return [chunk[rank] for chunk in self.pieces]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        pieces = whole.split([length for chunk in self.pieces for length in chunk])[rank :: len(self.pieces[0])]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def by_rank(self, whole: Tensor) -> Tensor:
        """The ranks' parts end to end."""
        return _transposed(whole, self.pieces)

    def in_order(self, parts: Tensor) -> Tensor:
        """The inverse of `by_rank`."""
        return _transposed(parts, list(zip(*self.pieces, strict=True)))


def chunk_lengths(total: int, chunk_size: int | None) -> list[int]:
    if chunk_size is None or total <= chunk_size:
        return [total]
    return [min(chunk_size, total - start) for start in range(0, total, chunk_size)]


def _transposed(tensor: Tensor, grid: Sequence[Sequence[int]]) -> Tensor:
    """Pieces that lie row by row, laid column by column."""
    columns = len(grid[0])
    if len(grid) == 1 or columns == 1:
        return tensor
    pieces = tensor.split([length for row in grid for length in row])
    return torch.cat([piece for column in range(columns) for piece in pieces[column::columns]])
