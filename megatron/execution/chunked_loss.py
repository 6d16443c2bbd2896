"""The loss of hidden states that come as FPDT's chunks. All chunks add to one fp32 gradient of the output matrix."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.execution.chunks import Chunks, Contents, Pieces, new_link
from megatron.kernels import loss
from megatron.kernels.backends.base import accumulation_dtype
from megatron.parallel.group import Group
from megatron.parallel.layers import Lengths, enter, leave


@dataclass(frozen=True)
class Targets:
    """Tensors with a value for each token are [s, b], and cover the tokens of all TP ranks in their true order."""

    labels: Sequence[Tensor]  # by chunk
    rows: Sequence[Tensor | None]  # by chunk, from `loss.target_rows`
    tp_lengths: Sequence[Lengths]  # by chunk
    group: Group
    vocabulary: loss.Vocabulary
    fused_kernels: bool

    def losses(self, hidden: Pieces, weight: Tensor) -> Tensor:
        parts = []
        for tokens, labels, rows in zip(self._gathered(hidden.read(), weight), self.labels, self.rows, strict=True):
            losses = loss.token_losses(tokens, weight, labels.flatten(), self.vocabulary, self.fused_kernels, rows=rows)
            parts.append(losses.view_as(labels))
        return torch.cat(parts)

    def differentiate(
        self, hidden: Pieces, weight: Tensor, factors: Tensor, grads: Pieces, trains_weight: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The losses, a unit, and the weight's gradient in that unit. The hidden states' gradients go to `grads`."""
        factors = factors.to(accumulation_dtype(weight))
        unit, grad_weight, losses = loss.unit_of(factors.flatten()), None, []
        by_chunk = factors.split([len(labels) for labels in self.labels])
        for index, tokens in enumerate(self._gathered(hidden.read(), weight)):
            labels = self.labels[index]
            plan = loss.plan_chunks(tokens, weight, self.fused_kernels, rows=self.rows[index])
            inputs = tokens, weight, labels.flatten(), by_chunk[index].flatten()
            found = loss.Gradients(*inputs, self.vocabulary, plan, unit, grad_weight, trains_weight=trains_weight)
            grad_weight = found.weight
            losses.append(found.losses.view_as(labels))
            grads.put(index, found.hidden.unflatten(0, labels.shape))
        grads.flush()
        return torch.cat(losses), unit, grad_weight

    def hand_back(self, grads: Iterable[Tensor], scale: Tensor, dtype: torch.dtype, target: Pieces) -> None:
        """Scales the gradients that `differentiate` made, and sums them over the TP ranks."""
        for index, grad in enumerate(grads):
            target.put(index, leave(loss.scaled(grad, scale, dtype), self.group, self.tp_lengths[index]))
        target.flush()

    def _gathered(self, chunks: Iterable[Tensor], weight: Tensor) -> Iterator[Tensor]:
        for chunk, lengths in zip(chunks, self.tp_lengths, strict=True):
            yield enter(chunk, self.group, lengths).flatten(0, 1).to(weight.dtype)


def chunked_loss(hidden: Chunks, weight: Tensor, targets: Targets, factors: Tensor | None) -> Tensor:
    """Each token's loss, or with `factors` their weighted sum, as in `kernels.loss`."""
    inputs = hidden.link, weight, hidden.contents(), targets
    if factors is None:
        return _TokenLosses.apply(*inputs)
    if torch.is_grad_enabled() and (hidden.link.requires_grad or weight.requires_grad):
        return _WeightedLoss.apply(*inputs, factors)
    return (_TokenLosses.apply(*inputs) * factors).sum()


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, weight: Tensor, source: Contents, targets: Targets) -> Tensor:
        # Backward reads the labels again, and by then the caller may have put the next batch in their place.
        ctx.targets = replace(targets, labels=[labels.clone() for labels in targets.labels])
        ctx.grads = source.grads
        ctx.save_for_backward(weight, *source.values.stored.values())
        return targets.losses(source.values, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *chunks = ctx.saved_tensors
        unscaled = ctx.grads.like()
        hidden, trains_weight = ctx.grads.like(chunks), ctx.needs_input_grad[1]
        _, unit, grad_weight = ctx.targets.differentiate(hidden, weight, grad, unscaled, trains_weight)
        ctx.targets.hand_back(unscaled.take(), unit, chunks[0].dtype, ctx.grads)
        if grad_weight is not None:
            grad_weight = loss.scaled(grad_weight, unit, weight.dtype)
        return new_link(grad.device), grad_weight, None, None


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, weight: Tensor, source: Contents, targets: Targets, factors: Tensor) -> Tensor:
        unscaled, trains_weight = source.grads.like(), ctx.needs_input_grad[1]
        losses, unit, grad_weight = targets.differentiate(source.values, weight, factors, unscaled, trains_weight)
        ctx.targets, ctx.grads, ctx.dtypes = targets, source.grads, (source.values.stored[0].dtype, weight.dtype)
        ctx.save_for_backward(losses, unit, grad_weight, *unscaled.stored.values())
        return (losses * factors).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        losses, unit, grad_weight, *unscaled = ctx.saved_tensors
        scale, (hidden_dtype, weight_dtype) = grad * unit, ctx.dtypes
        ctx.targets.hand_back(ctx.grads.like(unscaled).read(), scale, hidden_dtype, ctx.grads)
        if grad_weight is not None:
            grad_weight = loss.scaled(grad_weight, scale, weight_dtype)
        return new_link(grad.device), grad_weight, None, None, losses * grad
