"""Turns a mask into what the Triton kernels read: a label for each token, and for each block the steps worth taking.

It all happens on the queries' device, in linear memory and without waiting for it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.mask import Mask
from megatron.kernels.transfer import to_device


class Walks:
    """Query i sees key j if their labels are equal and not 0, and `nearest <= i - j <= farthest`."""

    def __init__(self, mask: Mask, batch: int, queries: int, keys: int, device: torch.device) -> None:
        self.nearest = -mask.query_offset if mask.causal else -keys
        self.farthest = queries if mask.window is None else min(queries, mask.window - 1 - mask.query_offset)
        if mask.query_segments is None or mask.key_segments is None:
            labels = torch.ones(batch, queries + keys, dtype=torch.int32, device=device)
        else:
            ids = to_device(torch.cat([mask.query_segments, mask.key_segments], 1), device).contiguous()
            ids = ids.int() if ids.dtype == torch.bool else ids
            labels = (torch.searchsorted(ids.sort().values, ids, out_int32=True) + 1) * (ids != 0)
        self.query_labels, self.key_labels = (
            part.clone(memory_format=torch.contiguous_format) for part in labels.split([queries, keys], 1)
        )
        self._tables: dict[tuple[bool, int, int, bool], Tensor] = {}

    def table(self, of_keys: bool, block: int, step: int, all_edges: bool) -> Tensor:
        """[b, blocks, 4], counted in steps: where a walk starts, where its unmasked part starts and stops, its end."""
        name = (of_keys, block, step, all_edges)
        if name not in self._tables:
            if of_keys:
                spans = _spans(self.key_labels, self.query_labels, self.nearest, self.farthest)
            else:
                spans = _spans(self.query_labels, self.key_labels, -self.farthest, -self.nearest)
            self._tables[name] = _table(*spans, block, step, all_edges)
        return self._tables[name]


def _spans(own: Tensor, other: Tensor, least: int, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each token, the span of the other side that holds all it meets, and whether it meets all of that span."""
    ordered, places = other.sort(stable=True)
    left, right = (torch.searchsorted(ordered, own, right=side) for side in (False, True))
    start = places.gather(1, left.clamp(max=other.size(1) - 1))
    stop = places.gather(1, (right - 1).clamp(min=0)) + 1
    is_unbroken = stop - start == right - left
    at = torch.arange(own.size(1), device=own.device)
    start, stop = start.maximum(at + least), stop.minimum(at + most + 1)
    is_empty = (own == 0) | (left == right) | (start >= stop)
    return start.masked_fill(is_empty, other.size(1)), stop.masked_fill(is_empty, 0), is_unbroken


def _table(start: Tensor, stop: Tensor, is_unbroken: Tensor, block: int, step: int, all_edges: bool) -> Tensor:
    def by_block(values: Tensor) -> Tensor:
        at = torch.arange(values.size(1), device=values.device)
        # Repeating the last token fills the last block without moving its bounds.
        return values[:, F.pad(at, (0, -len(at) % block), value=len(at) - 1)].unflatten(1, (-1, block))

    starts, stops = by_block(start), by_block(stop)
    first = starts.amin(2) // step
    end = first.maximum(-(-stops.amax(2) // step))
    inner_first, inner_end = -(-starts.amax(2) // step), stops.amin(2) // step
    has_inner = (inner_first < inner_end) & by_block(is_unbroken).all(2) & (not all_edges)
    return torch.stack([first, inner_first.where(has_inner, first), inner_end.where(has_inner, first), end], 2).int()
