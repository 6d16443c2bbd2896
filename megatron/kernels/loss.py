"""The output projection and cross-entropy as one operation that never holds all the logits.

`hidden` is [tokens, h], `weight` is this rank's rows of the output matrix, and a label of -100 has no loss.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.backends.base import accumulation_dtype
from megatron.kernels.linear import linear, suits_onednn, weight_gradient

IGNORED = -100
# Logits in one chunk. The CPU wants them to stay in its cache; a GPU wants few, large products.
CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
_MIN_CHUNK_TOKENS = 256  # each chunk reads the whole weight and rewrites its gradient


class Vocabulary(NamedTuple):
    """This rank's words. Rows of the weight beyond them are padding, and take no probability."""

    words: range
    gather: Callable[[Tensor], Tensor] | None = None  # joins the ranks' tensors along dimension 0


def token_losses(hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
    """The loss of each token. Backward computes the logits again."""
    return _TokenLosses.apply(hidden, weight, labels, vocabulary)


def weighted_loss(hidden: Tensor, weight: Tensor, labels: Tensor, factors: Tensor, vocabulary: Vocabulary) -> Tensor:
    """The sum of the losses times `factors`. The gradients are made on the way, so the logits are computed once."""
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _WeightedLoss.apply(hidden, weight, labels, factors, vocabulary)
    return (token_losses(hidden, weight, labels, vocabulary) * factors).sum()


class _Chunk:
    """The softmax of some tokens."""

    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> None:
        words = vocabulary.words
        logits = linear(hidden, weight).to(accumulation_dtype(hidden))
        logits[:, len(words) :] = -torch.inf
        self.live = labels != IGNORED
        self.is_here = (labels >= words.start) & (labels < words.stop)
        self.column = ((labels - words.start) * self.is_here)[:, None]
        target = logits.gather(1, self.column)[:, 0].where(self.is_here, 0)
        # A rank may hold nothing but padding.
        self.peak = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)
        self.exponentials = logits.sub_(self.peak[:, None]).exp_()
        self.lse = self.peak + self.exponentials.sum(1).log_()
        if vocabulary.gather:
            ranks = vocabulary.gather(torch.stack([self.lse, target])[None])
            self.lse, target = ranks[:, 0].logsumexp(0), ranks[:, 1].sum(0)
        self.losses = (self.lse - target).where(self.live, 0)

    def grad_logits(self, factors: Tensor) -> Tensor:
        """Softmax minus one-hot, times `factors`. It overwrites the exponentials."""
        factors = factors * self.live
        grad = self.exponentials.mul_(((self.peak - self.lse).exp_() * factors)[:, None])
        return grad.scatter_add_(1, self.column, -(factors * self.is_here)[:, None])


def _spans(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    # Ranks must cut alike, and they do: all hold the same number of rows.
    size = max(_MIN_CHUNK_TOKENS, CHUNK_LOGITS.get(hidden.device.type, 0) // len(weight))
    return (slice(start, start + size) for start in range(0, len(hidden), size))


class _Gradients:
    """One pass over the chunks. It gives the losses, and the gradients of their weighted sum divided by `unit`."""

    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, factors: Tensor, vocabulary: Vocabulary) -> None:
        dtype = accumulation_dtype(hidden)
        self.losses = hidden.new_empty(len(hidden), dtype=dtype)
        self.hidden = hidden.new_empty(hidden.shape)
        self.weight = weight.new_zeros(weight.shape, dtype=dtype)
        # Factors of about 1 keep half precision from underflowing before the loss scale has been applied.
        factors = factors.to(dtype)
        self.unit = torch.cat([factors.abs(), factors.new_full((1,), torch.finfo(dtype).tiny)]).max()
        for span in _spans(hidden, weight):
            chunk = _Chunk(hidden[span], weight, labels[span], vocabulary)
            self.losses[span] = chunk.losses
            grad = chunk.grad_logits(factors[span] / self.unit).to(hidden.dtype)
            self.hidden[span] = linear(grad, weight.T)
            if hidden.dtype == dtype and not suits_onednn(grad, weight.T):
                self.weight.addmm_(grad.T, hidden[span])
            else:
                self.weight += weight_gradient(grad, hidden[span])


def _scaled(grad: Tensor, scale: Tensor) -> Tensor:
    # A 0-d factor would be rounded to the other operand's dtype, where a loss scale overflows.
    return (grad * scale.view(1, 1)).to(grad.dtype)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.vocabulary = vocabulary
        losses = hidden.new_empty(len(hidden), dtype=accumulation_dtype(hidden))
        for span in _spans(hidden, weight):
            losses[span] = _Chunk(hidden[span], weight, labels[span], vocabulary).losses
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        grads = _Gradients(hidden, weight, labels, grad, ctx.vocabulary)
        return _scaled(grads.hidden, grads.unit), grads.weight.mul_(grads.unit), None, None


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, factors: Tensor, vocabulary: Vocabulary
    ) -> Tensor:
        grads = _Gradients(hidden, weight, labels, factors, vocabulary)
        ctx.save_for_backward(grads.hidden, grads.weight, grads.unit, grads.losses)
        return (grads.losses * factors).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, unit, losses = ctx.saved_tensors
        return _scaled(grad_hidden, grad * unit), _scaled(grad_weight, grad * unit), None, losses * grad, None
