"""Cuts masked attention into the pieces that fused kernels are good at: full rectangles and causal squares.

Documents, padding and a cache need nothing else. What is left over becomes small blocks with a bias.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels.mask import Mask

BLOCK = 512  # a bias or a matrix of scores never has more than BLOCK x BLOCK entries for one head
_MIN_QUERIES_PER_TILE = 4  # below this mean, launching a kernel for each tile costs more than a bias does


class Kind(Enum):
    FULL = auto()
    CAUSAL = auto()  # always square, because kernels disagree on where the diagonal of a rectangle starts
    BIASED = auto()


class Tile(NamedTuple):
    batch: slice
    queries: slice
    keys: slice
    kind: Kind


class Plan(NamedTuple):
    tiles: list[Tile]  # together they hold each visible pair once
    overlapping: bool  # whether some query is in two tiles, so that their results must be merged


class _Run(NamedTuple):
    segment: int
    start: int
    stop: int


def plan(mask: Mask, batch: int, queries: int, keys: int, device: torch.device) -> Plan:
    shape = (batch, queries, keys)
    if shape not in mask.plans:
        tiles = exact(mask, *shape)
        if tiles is None:
            tiles = list(_block_tiles(mask, *shape, device))
        mask.plans[shape] = Plan(tiles, _share_queries(tiles))
    return mask.plans[shape]


def _share_queries(tiles: list[Tile]) -> bool:
    ordered = sorted(tiles, key=lambda tile: (tile.batch.start, tile.queries.start, tile.queries.stop))
    return any(
        first.batch.start == second.batch.start and second.queries.start < first.queries.stop
        for first, second in pairwise(ordered)
    )


def exact(mask: Mask, batch: int, queries: int, keys: int) -> list[Tile] | None:
    """Tiles that need no bias, or None where there are none or too many."""
    name = ("exact", batch, queries, keys)
    if name not in mask.plans:
        mask.plans[name] = _exact_tiles(mask, batch, queries, keys) if batch and queries and keys else []
    return mask.plans[name]


def hides_all(mask: Mask, batch: int, queries: int, keys: int, device: torch.device) -> bool:
    """Stops at the first visible block, since a back end that takes the whole mask has no use for the rest."""
    tiles = exact(mask, batch, queries, keys)
    return not any(_block_tiles(mask, batch, queries, keys, device) if tiles is None else tiles)


def blocks(tile: Tile) -> Iterator[Tile]:
    """The same pairs in tiles small enough to hold as scores."""
    for queries in _cut(tile.queries, BLOCK):
        keys = tile.keys
        if tile.kind is Kind.CAUSAL:
            shift = tile.keys.start - tile.queries.start
            yield Tile(tile.batch, queries, slice(queries.start + shift, queries.stop + shift), Kind.CAUSAL)
            keys = slice(tile.keys.start, queries.start + shift)
        for part in _cut(keys, _key_block(queries)):
            yield Tile(tile.batch, queries, part, Kind.BIASED if tile.kind is Kind.BIASED else Kind.FULL)


def _cut(span: slice, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size))


def _key_block(queries: slice) -> int:
    return BLOCK * (BLOCK // (queries.stop - queries.start))


def _runs(segments: Tensor | None, batch: int, length: int) -> list[list[_Run]]:
    """Each row's stretches of one document."""
    if segments is None:
        return [[_Run(1, 0, length)]] * batch
    rows = []
    for row in segments.cpu():
        ids, counts = torch.unique_consecutive(row, return_counts=True)
        bounds = pairwise([0, *counts.cumsum(0).tolist()])
        rows.append([_Run(segment, *span) for segment, span in zip(ids.tolist(), bounds, strict=True) if segment])
    return rows


def _exact_tiles(mask: Mask, batch: int, queries: int, keys: int) -> list[Tile] | None:
    if mask.explicit is not None or (mask.window is not None and mask.window < queries + mask.query_offset):
        return None
    limit = max(2, batch * queries // _MIN_QUERIES_PER_TILE)
    layouts = zip(_runs(mask.query_segments, batch, queries), _runs(mask.key_segments, batch, keys), strict=True)
    tiles: list[Tile] = []
    rows = slice(0, 0)
    for (query_runs, key_runs), alike in groupby(layouts):
        rows = slice(rows.stop, rows.stop + len(list(alike)))
        keys_of = defaultdict(list)
        for run in key_runs:
            keys_of[run.segment].append(run)
        for query_run in query_runs:
            for key_run in keys_of[query_run.segment]:
                tiles += _rectangle(mask, rows, query_run, key_run)
            if len(tiles) > limit:
                return None
    return tiles


def _rectangle(mask: Mask, rows: slice, queries: _Run, keys: _Run) -> list[Tile]:
    """What causality leaves of a rectangle: the keys before every query, the diagonal, and the queries after it."""
    offset = mask.query_offset
    every_query = slice(queries.start, queries.stop)
    first, last = max(keys.start, queries.start + offset), min(keys.stop, queries.stop + offset)
    if not mask.causal:
        tiles = [Tile(rows, every_query, slice(keys.start, keys.stop), Kind.FULL)]
    elif queries.stop - queries.start == 1:
        tiles = [Tile(rows, every_query, slice(keys.start, last), Kind.FULL)]
    else:
        tiles = [
            Tile(rows, every_query, slice(keys.start, min(first, keys.stop)), Kind.FULL),
            Tile(rows, slice(first - offset, last - offset), slice(first, last), Kind.CAUSAL),
            Tile(rows, slice(last - offset, queries.stop), slice(first, last), Kind.FULL),
        ]
    return [tile for tile in tiles if tile.keys.start < tile.keys.stop and tile.queries.start < tile.queries.stop]


def _block_tiles(mask: Mask, batch: int, queries: int, keys: int, device: torch.device) -> Iterator[Tile]:
    """Looks at the mask a block at a time, dropping the hidden blocks and joining the visible ones."""
    rows = slice(0, batch)
    for part in _cut(slice(0, queries), BLOCK):
        first = 0 if mask.window is None else max(0, part.start + mask.query_offset - mask.window + 1)
        last = min(keys, part.stop + mask.query_offset) if mask.causal else keys
        kinds = [(_kind(mask, rows, part, span, device), span) for span in _cut(slice(first, last), _key_block(part))]
        for kind, group in groupby(kinds, key=lambda pair: pair[0]):
            spans = [span for _, span in group]
            if kind is Kind.FULL:
                spans = [slice(spans[0].start, spans[-1].stop)]
            if kind is not None:
                yield from (Tile(rows, part, span, kind) for span in spans)


def _kind(mask: Mask, rows: slice, queries: slice, keys: slice, device: torch.device) -> Kind | None:
    # The host must know the answer, so only a 4-D mask, which lies on the device, is looked at there.
    hidden = mask.hidden(rows, queries, keys, torch.device("cpu") if mask.explicit is None else device)
    if hidden.all():
        return None
    addend = mask.addend(rows, queries, keys)
    if addend is not None and ((addend != 0) & ~hidden).any():
        return Kind.BIASED
    if not hidden.any():
        return Kind.FULL
    is_square = hidden.size(2) == hidden.size(3)
    return Kind.CAUSAL if is_square and torch.equal(hidden, torch.ones_like(hidden).triu(1)) else Kind.BIASED
