"""Which tokens of a sequence each rank holds."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.parallel.group import even_lengths, spans, transposed

# More blocks balance packed documents better, but each pair of blocks is a kernel call of its own.
_SHORTEST_BLOCK, _MOST_ROUNDS = 2048, 4


class Cut(NamedTuple):
    """The sequence is chunks end to end, each chunk is pieces end to end, and rank r holds piece r of every chunk.

    Without FPDT there is one chunk. Under context parallelism a chunk's tokens are first put in the order of the ranks
    that `deal_blocks` gives them to. Tensors have the sequence along dimension 0.
    """

    pieces: Sequence[Sequence[int]]  # their lengths, by chunk and then by rank
    context_ranks: int = 1

    @classmethod
    def even(cls, chunks: Sequence[int], ranks: int, context_ranks: int = 1) -> "Cut":
        """The tokens of each context-parallel rank are cut evenly over `ranks` neighbours."""
        pieces = []
        for chunk in chunks:
            shares = [sum(map(len, blocks)) for blocks in deal_blocks(chunk, context_ranks)]
            pieces.append([length for share in shares for length in even_lengths(share, ranks)])
        return cls(pieces, context_ranks)

    @property
    def lengths(self) -> list[int]:
        """Of each rank's part."""
        return [sum(pieces) for pieces in zip(*self.pieces, strict=True)]

    def held_by(self, rank: int) -> list[int]:
        return [chunk[rank] for chunk in self.pieces]

    def with_chunks(self, count: int) -> "Cut":
        """With empty chunks at the end, so that there are so many."""
        empty = [[0] * len(self.pieces[0])] * (count - len(self.pieces))
        return self._replace(pieces=[*self.pieces, *empty])

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """It copies only this rank's tokens, and nothing if they lie together."""
        edges = [edge for place in self._places(rank) for edge in (place.start, place.stop)] or [0, 0]
        # Slices would each make a full-size gradient.
        pieces = whole.split([stop - start for start, stop in pairwise([0, *edges, sum(self.lengths)])])[1::2]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def by_rank(self, whole: Tensor) -> Tensor:
        """The ranks' parts end to end."""
        return transposed(self._dealt(whole), self.pieces)

    def in_order(self, parts: Tensor) -> Tensor:
        """The inverse of `by_rank`."""
        dealt = transposed(parts, list(zip(*self.pieces, strict=True)))
        if self.context_ranks == 1 or not len(dealt):
            return dealt
        blocks = self._blocks()
        return _reordered(dealt, blocks, sorted(blocks, key=lambda block: block.start))

    def _places(self, rank: int) -> Iterator[range]:
        """The stretches of the sequence that a rank holds."""
        neighbours = len(self.pieces[0]) // self.context_ranks
        context_rank, neighbour = divmod(rank, neighbours)
        for chunk, pieces in zip(spans([sum(pieces) for pieces in self.pieces]), self.pieces, strict=True):
            blocks = deal_blocks(len(chunk), self.context_ranks)[context_rank]
            skipped, wanted = sum(pieces[rank - neighbour : rank]), pieces[rank]
            for block in blocks:
                taken = chunk[block.start : block.stop][skipped : skipped + wanted]
                skipped, wanted = max(0, skipped - len(block)), wanted - len(taken)
                if taken:
                    yield taken

    def _dealt(self, whole: Tensor) -> Tensor:
        if self.context_ranks == 1 or not len(whole):
            return whole
        blocks = self._blocks()
        return _reordered(whole, sorted(blocks, key=lambda block: block.start), blocks)

    def _blocks(self) -> list[range]:
        """Their places in the sequence, by chunk and then by context-parallel rank."""
        return [
            chunk[block.start : block.stop]
            for chunk in spans([sum(pieces) for pieces in self.pieces])
            for blocks in deal_blocks(len(chunk), self.context_ranks)
            for block in blocks
        ]


def deal_blocks(tokens: int, ranks: int) -> list[list[range]]:
    """Each context-parallel rank's blocks of a sequence, in order.

    They are dealt to the ranks forwards and then backwards, as in 0 1 2 2 1 0. A later query sees more keys, so that
    gives every rank the same causal work.
    """
    if ranks == 1:
        return [[range(tokens)] if tokens else []]
    rounds = min(max(1, tokens // (2 * ranks * _SHORTEST_BLOCK)), _MOST_ROUNDS)
    owners = [*range(ranks), *reversed(range(ranks))] * rounds
    dealt: list[list[range]] = [[] for _ in range(ranks)]
    for owner, block in zip(owners, spans(even_lengths(tokens, len(owners))), strict=True):
        if block:
            dealt[owner].append(block)
    return dealt


def chunk_lengths(total: int, chunk_size: int | None) -> list[int]:
    if chunk_size is None or total <= chunk_size:
        return [total]
    return [min(chunk_size, total - start) for start in range(0, total, chunk_size)]


def _reordered(tensor: Tensor, held: Sequence[range], wanted: Sequence[range]) -> Tensor:
    parts = dict(zip(held, tensor.split([len(block) for block in held]), strict=True))
    return torch.cat([parts[block] for block in wanted])
