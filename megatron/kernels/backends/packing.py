"""Lays the documents of a batch end to end, without its padding, as variable-length flash attention takes them.

That kernel aligns a document's last query with its last key. Causality and the window, both counted from there, hold
for a whole launch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels.mask import Mask
from megatron.kernels.transfer import to_device

MOST_DOCUMENTS = 512  # in a launch: its backward pass sets aside 128 rows of fp32 gradients for each, however short


class Tokens(NamedTuple):
    places: Tensor | slice  # in a [s, b] tensor, flattened
    bounds: Tensor  # where each document starts among these tokens, and the end
    longest: int

    def take(self, tensor: Tensor) -> Tensor:
        flat = tensor.flatten(0, 1)
        return flat[self.places] if isinstance(self.places, slice) else flat.index_select(0, self.places)


class Pack(NamedTuple):
    """One launch. No token is in two, and each query sees a key."""

    queries: Tokens
    keys: Tokens
    causal: bool
    reach: int  # how many keys before its aligned one a query sees; -1 for all


def plan(mask: Mask, batch: int, queries: int, keys: int, device: torch.device) -> list[Pack] | None:
    """None if the kernel cannot express the mask, as with a window over a document that has holes."""
    name = ("packs", batch, queries, keys)
    if name not in mask.plans:
        mask.plans[name] = None if mask.explicit is not None else _packs(mask, batch, queries, keys, device)
    return mask.plans[name]


def _packs(mask: Mask, batch: int, queries: int, keys: int, device: torch.device) -> list[Pack] | None:
    query_codes, key_codes = _codes(mask, batch, queries, keys)
    length = queries + keys
    document, at = query_codes // length, query_codes % length + mask.query_offset
    first = torch.zeros_like(at) if mask.window is None else (at - mask.window + 1).clamp(0, keys)
    end = (at + 1).clamp(0, keys) if mask.causal else torch.full_like(at, keys)
    # Each query sees the sorted keys from `low` up to `high`.
    low, high = (torch.searchsorted(key_codes, document * length + bound) for bound in (first, end))
    query_codes, document, low, high = (t[low < high] for t in (query_codes, document, low, high))
    if not len(document):
        return []

    _, member, counts = document.unique_consecutive(return_inverse=True, return_counts=True)
    last = counts.cumsum(0) - 1
    starts, stops = low[last - counts + 1], high[last]
    aligned = stops[member] - 1 - (last[member] - _count(len(member)))
    causal = torch.equal(high, aligned + 1)
    reaches = stops - 1 - low[last]
    is_cut = low[last] > starts
    if not (causal or torch.equal(high, stops[member])):
        return None
    if not torch.equal(low, starts[member].maximum(aligned - reaches[member])):
        return None
    # A document that is shorter than the window can share a launch with those that it cuts.
    widest = reaches.where(is_cut, -1).max()
    reaches = reaches.where(is_cut, widest.where(reaches <= widest, -1))

    def tokens(codes: Tensor, begins: Tensor, sizes: Tensor) -> Tokens:
        bounds = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        codes = codes[(begins - bounds[:-1]).repeat_interleave(sizes) + _count(int(bounds[-1]))]
        places = codes % length * batch + codes // length // length
        is_run = bool((places.diff() == 1).all())
        run = slice(int(places[0]), int(places[-1]) + 1)
        return Tokens(run if is_run else to_device(places, device), to_device(bounds.int(), device), int(sizes.max()))

    packs = []
    for reach in reaches.unique().tolist():
        for documents in (reaches == reach).nonzero()[:, 0].split(MOST_DOCUMENTS):
            query_tokens = tokens(query_codes, (last - counts + 1)[documents], counts[documents])
            key_tokens = tokens(key_codes, starts[documents], (stops - starts)[documents])
            packs.append(Pack(query_tokens, key_tokens, causal, reach))
    return packs


def _codes(mask: Mask, batch: int, queries: int, keys: int) -> list[Tensor]:
    """The real queries and keys, sorted, each as one number whose digits are its row, its document and its position.

    A document's digit is where it first appears, so that documents which already lie end to end stay where they are.
    """
    length = queries + keys
    ids = torch.ones(batch, length, dtype=torch.int64, device="cpu")
    if mask.query_segments is not None and mask.key_segments is not None:
        ids = torch.cat([mask.query_segments, mask.key_segments], 1).cpu()
    found, labels = ids.unique(return_inverse=True)
    places = _count(length).expand(batch, -1)
    firsts = labels.new_full((batch, len(found)), length).scatter_reduce(1, labels, places, "amin").gather(1, labels)
    codes = (_count(batch)[:, None] * length + firsts) * length + torch.cat([_count(queries), _count(keys)])
    return [codes[:, side][ids[:, side] != 0].sort().values for side in (slice(queries), slice(queries, None))]


def _count(stop: int) -> Tensor:
    return torch.arange(stop, device="cpu")
