"""The attention primitive that every path uses.

Queries are [s, b, heads, d]. Keys and values are [s, b, K/V heads, d], unexpanded. All may have any strides.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import backends, tiles, usage
from megatron.kernels.backends import Backend, Options, Request
from megatron.kernels.backends.base import Gradients, accumulation_dtype
from megatron.kernels.bound import run_with_autograd
from megatron.kernels.dropout import Dropout
from megatron.kernels.mask import Mask
from megatron.kernels.tiles import Kind, Tile


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    dropout: Dropout | None = None,
    backend: str = "auto",
) -> Tensor:
    """Differentiable attention, shaped like `query`. With no mask it is causal, the last query at the last key.

    `backend` is "auto", "torch" or a name from `backends.availability`, which then serves whatever it supports.
    """
    mask = mask or Mask(query_offset=len(key) - len(query))
    return BoundAttention(mask=mask, scale=scale, dropout=dropout, backend=backend)(query, key, value)


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    *,
    scale: float | None = None,
    dropout: Dropout | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The output, and the logsumexp of each query's scores as [s, b, heads]: zeros and -inf if it sees nothing."""
    _check(query, key, value, mask)
    request = _request(query, mask, scale, dropout, backend)
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        if whole := backends.choose_whole(query, key, mask, backend, dropout is not None):
            usage.record("attention", whole.name)
            return whole.forward(request, query, key, value)

        work = _TileCalls(query, key, request, backend)
        if work.is_one_call:
            ((tile, kernel, options),) = work
            output, lse = kernel.forward(options, *map(_heads_first, (query, key, value)))
            return _sequence_first(output).to(query.dtype), _sequence_first(lse)

        output = query.new_zeros(query.shape, dtype=work.sum_dtype)
        lse = query.new_full(query.shape[:3], -torch.inf, dtype=accumulation_dtype(query))
        for tile, kernel, options in work:
            rows, columns = (tile.queries, tile.batch), (tile.keys, tile.batch)
            part = kernel.forward(options, *map(_heads_first, (query[rows], key[columns], value[columns])))
            if work.overlapping:
                merge(output[rows], lse[rows], *map(_sequence_first, part))
            else:
                output[rows], lse[rows] = map(_sequence_first, part)
        return output.to(query.dtype), lse


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    mask: Mask,
    *,
    scale: float | None = None,
    dropout: Dropout | None = None,
    backend: str = "auto",
) -> Gradients:
    """These keys' share of the gradients of q, k and v, given the output and logsumexp over *all* keys."""
    _check(query, key, value, mask)
    _check_results(query, grad, output, lse)
    request = _request(query, mask, scale, dropout, backend)
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        # A row that sees nothing has only hidden scores, so any finite value gives it weights of zero.
        lse = lse.masked_fill(lse == -torch.inf, 0)
        if whole := backends.choose_whole(query, key, mask, backend, dropout is not None):
            return whole.backward(request, grad, query, key, value, output, lse)

        work, grads = _TileCalls(query, key, request, backend), []
        if not work.is_one_call:
            grads = [t.new_zeros(t.shape, dtype=work.sum_dtype) for t in (query, key, value)]
        for tile, kernel, options in work:
            rows, columns = (tile.queries, tile.batch), (tile.keys, tile.batch)
            inputs = grad[rows], query[rows], key[columns], value[columns], output[rows], lse[rows]
            parts = [_sequence_first(part) for part in kernel.backward(options, *map(_heads_first, inputs))]
            if work.is_one_call:
                grads = parts
                continue
            for total, where, part in zip(grads, (rows, columns, columns), parts, strict=True):
                total[where].add_(part)
        grad_query, grad_key, grad_value = (total.to(query.dtype) for total in grads)
        return grad_query, grad_key, grad_value


class BoundAttention:
    """A `Kernel` over all the keys at once. `options` are the primitive's."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return run_with_autograd(self, query, key, value)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return attention_forward(query, key, value, **self.options)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        return attention_backward(grad, query, key, value, output, lse, **self.options)


def merge(output: Tensor, lse: Tensor, other_output: Tensor, other_lse: Tensor) -> None:
    """Fold attention over other keys into `output` and `lse`, in place."""
    total = torch.logaddexp(lse, other_lse)
    finite = total.masked_fill(total == -torch.inf, 0)
    output.mul_((lse - finite).exp_()[..., None]).addcmul_(other_output, (other_lse - finite).exp_()[..., None])
    lse.copy_(total)


def _request(query: Tensor, mask: Mask, scale: float | None, dropout: Dropout | None, backend: str) -> Request:
    backends.require(backend, query.device, query.dtype, query.size(3))
    return Request(mask, query.size(3) ** -0.5 if scale is None else scale, dropout)


class _TileCalls:
    """The kernel calls that make up one attention call, the same in both directions."""

    def __init__(self, query: Tensor, key: Tensor, request: Request, name: str) -> None:
        self.query = query
        self.mask, self.scale, self.dropout = request
        planned, overlapping = tiles.plan(self.mask, query.size(1), len(query), len(key), query.device)
        self.calls: list[tuple[Tile, Backend]] = []
        if query.size(2):  # a rank may hold no head
            for tile in planned:
                backend = backends.choose(query, tile, self.dropout is not None, name)
                parts = tiles.blocks(tile) if backend.holds_scores else [tile]
                self.calls += [(part, backend) for part in parts]
        self.overlapping = overlapping or len(self.calls) > len(planned)
        whole = (slice(0, query.size(1)), slice(0, len(query)), slice(0, len(key)))
        self.is_one_call = len(self.calls) == 1 and self.calls[0][0][:3] == whole
        # With a window, several tiles add to one key's gradient even where no query is in two.
        self.sum_dtype = accumulation_dtype(query) if len(self.calls) > 1 else query.dtype

    def __iter__(self) -> Iterator[tuple[Tile, Backend, Options]]:
        for index, (tile, backend) in enumerate(self.calls):
            bias = None
            if tile.kind is Kind.BIASED:
                bias = self.mask.bias(*tile[:3], accumulation_dtype(self.query), self.query.device)
            usage.record("attention", backend.name)
            dropout = self.dropout.part(index) if self.dropout else None
            yield tile, backend, Options(self.scale, tile.kind is Kind.CAUSAL, bias, dropout)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.movedim(0, 2)


def _sequence_first(tensor: Tensor) -> Tensor:
    return tensor.movedim(2, 0)


def _fit_together(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.dim() != 4 or key.dim() != 4 or key.shape != value.shape:
        return False
    _, batch, heads, size = query.shape
    _, key_batch, key_heads, key_size = key.shape
    heads_divide = heads % key_heads == 0 if key_heads else heads == 0
    return (batch, size) == (key_batch, key_size) and heads_divide and query.dtype == key.dtype == value.dtype


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> None:
    """The fused kernels read out of bounds rather than complain."""
    if not _fit_together(query, key, value):
        found = ", ".join(f"{list(t.shape)} {t.dtype}" for t in (query, key, value))
        raise UsageError(
            f"attention got {found}; it needs q as [s, b, heads, d] and k and v as [keys, b, K/V heads, d], "
            "of one dtype, with heads a multiple of K/V heads"
        )
    (queries, batch, heads, _), keys = query.shape, len(key)
    segments = [None if ids is None else tuple(ids.shape) for ids in (mask.query_segments, mask.key_segments)]
    if segments not in ([None, None], [(batch, queries), (batch, keys)]):
        raise UsageError(f"the mask's segments have shapes {segments}, not {[(batch, queries), (batch, keys)]}")
    if mask.explicit is not None:
        shape = tuple(mask.explicit.shape)
        if shape not in [(rows, each, queries, keys) for rows in (1, batch) for each in (1, heads)]:
            raise UsageError(f"the mask has shape {list(shape)}, not [{batch} or 1, {heads} or 1, {queries}, {keys}]")


def _check_results(query: Tensor, grad: Tensor, output: Tensor, lse: Tensor) -> None:
    needed = {"grad": (grad, query.shape), "output": (output, query.shape), "lse": (lse, query.shape[:3])}
    for name, (tensor, shape) in needed.items():
        if tensor.shape != shape:
            raise UsageError(
                f"attention's {name} has shape {list(tensor.shape)}, but q of {list(query.shape)} needs {list(shape)}"
            )
