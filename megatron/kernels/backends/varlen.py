"""torch's variable-length flash attention: all documents and windows in one launch.

Only its private operators take dropout and a logsumexp from elsewhere.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.backends import packing
from megatron.kernels.backends.base import Gradients, Request, needs_gpu, packed
from megatron.kernels.backends.cuda import aligned, fits_flash
from megatron.kernels.backends.packing import Pack, Tokens
from megatron.kernels.dropout import Dropout, seeded
from megatron.kernels.mask import Mask


class VarlenFlash:
    name = "varlen-flash"

    def unavailable(self, device: torch.device) -> str | None:
        return needs_gpu(device, 8)

    def supports(self, query: Tensor, key: Tensor, mask: Mask) -> bool:
        return fits_flash(query) and _plan(mask, query, key) is not None

    def forward(self, request: Request, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        outputs, sums = [], []
        for pack, dropout, arguments in _launches(request, query, key):
            with seeded(dropout.seed, query.device) if dropout else nullcontext():
                output, lse, *state, _ = torch.ops.aten._flash_attention_forward(
                    *_take(pack, query, key, value), return_debug_mask=False, **arguments
                )
            if dropout:
                dropout.states[dropout.seed] = state
            outputs.append((pack.queries, output))
            sums.append((pack.queries, lse.T))
        return _spread(outputs, query, 0), _spread(sums, query[..., 0].float(), -torch.inf)

    def backward(
        self, request: Request, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        parts: list[list[tuple[Tokens, Tensor]]] = [[], [], []]
        for pack, dropout, arguments in _launches(request, query, key):
            state, unused = dropout.states[dropout.seed] if dropout else [query.new_empty(2, dtype=torch.uint64)] * 2
            grads = torch.ops.aten._flash_attention_backward(
                aligned(pack.queries.take(grad)),
                *_take(pack, query, key, value),
                aligned(pack.queries.take(output)),
                packed(pack.queries.take(lse).T),
                rng_state=state,
                unused=unused,
                **arguments,
            )
            for found, tokens, part in zip(parts, (pack.queries, pack.keys, pack.keys), grads, strict=True):
                found.append((tokens, part))
        return _spread(parts[0], query, 0), _spread(parts[1], key, 0), _spread(parts[2], value, 0)


def _plan(mask: Mask, query: Tensor, key: Tensor) -> list[Pack] | None:
    return packing.plan(mask, query.size(1), len(query), len(key), query.device)


def _launches(request: Request, query: Tensor, key: Tensor) -> Iterator[tuple[Pack, Dropout | None, dict[str, Any]]]:
    for index, pack in enumerate(_plan(request.mask, query, key) or []):
        dropout = request.dropout.part(index) if request.dropout else None
        arguments = {
            "cum_seq_q": pack.queries.bounds,
            "cum_seq_k": pack.keys.bounds,
            # Told of single queries, the kernel regroups the heads, and the logsumexp with them.
            "max_q": max(2, pack.queries.longest),
            # It stands in for a window's open side, which must be wide enough for the first query too.
            "max_k": max(pack.queries.longest, pack.keys.longest),
            "dropout_p": dropout.probability if dropout else 0.0,
            "is_causal": pack.causal,
            "scale": request.scale,
            "window_size_left": pack.reach,
            "window_size_right": 0 if pack.causal else -1,
        }
        yield pack, dropout, arguments


def _take(pack: Pack, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [aligned(tensor) for tensor in (pack.queries.take(query), pack.keys.take(key), pack.keys.take(value))]


def _spread(parts: Sequence[tuple[Tokens, Tensor]], like: Tensor, rest: float) -> Tensor:
    """Puts the launches' results back in their places."""
    count = like.size(0) * like.size(1)
    is_covered = sum(len(part) for _, part in parts) == count
    if is_covered and len(parts) == 1 and isinstance(parts[0][0].places, slice):
        return parts[0][1].unflatten(0, like.shape[:2])
    whole = like.new_empty(like.shape) if is_covered else like.new_full(like.shape, rest)
    for tokens, part in parts:
        whole.flatten(0, 1)[tokens.places] = part
    return whole
