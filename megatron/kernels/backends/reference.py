"""Attention as plain matrix products, a block at a time. It takes whatever the fused kernels refuse."""

import torch
from torch import Tensor

from megatron.kernels.backends.base import Gradients, Options, accumulation_dtype
from megatron.kernels.tiles import Tile


class Reference:
    name = "reference"
    holds_scores = True

    def unavailable(self, device: torch.device) -> str | None:
        return None

    def supports(self, query: Tensor, tile: Tile, dropout: bool) -> bool:
        return True

    def forward(self, options: Options, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        shape = query.shape
        query, key, value = _grouped(key.size(1), query, key, value)
        scores = _scores(query, key, shape, options)
        peak = scores.amax(-1, keepdim=True).nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=0)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if options.dropout:
            weights = options.dropout(weights)
        # The total is at least 1 unless the row sees nothing.
        output = (weights @ value).div_(total.clamp(min=1))
        return output.view(shape), (peak + total.log()).view(shape[:3])

    def backward(
        self, options: Options, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        shape = query.shape
        grad, query, key, value, output, lse = _grouped(key.size(1), grad, query, key, value, output, lse[..., None])
        weights = _scores(query, key, shape, options).sub_(lse).exp_()
        kept = options.dropout(weights) if options.dropout else weights
        grad_scores = (grad @ value.mT).mul_(kept).addcmul_(weights, (grad * output).sum(-1, keepdim=True), value=-1)
        grad_query = (grad_scores @ key).mul_(options.scale)
        return grad_query.view(shape), (grad_scores.mT @ query).mul_(options.scale), kept.mT @ grad


def _grouped(groups: int, *tensors: Tensor) -> list[Tensor]:
    """The queries that share a K/V head become rows of one matrix, so that keys and values are not repeated."""
    return [t.to(accumulation_dtype(t)).reshape(t.size(0), groups, -1, t.size(3)) for t in tensors]


def _scores(query: Tensor, key: Tensor, shape: torch.Size, options: Options) -> Tensor:
    scores = (query * options.scale) @ key.mT
    by_head = scores.view(*shape[:3], -1)
    if options.bias is not None:
        by_head += options.bias
    if options.causal:
        by_head.masked_fill_(scores.new_ones(by_head.shape[2:], dtype=torch.bool).triu_(1), -torch.inf)
    return scores
