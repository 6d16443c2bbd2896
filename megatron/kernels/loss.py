"""The output projection and cross-entropy as one operation that never holds all the logits.

`hidden` is [tokens, h], `weight` is this rank's rows of the output matrix, and a label of -100 has no loss.
Given `rows`, which `target_rows` finds, logits are made for those tokens alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels import cpp_elementwise, fused, usage
from megatron.kernels.backends.base import accumulation_dtype
from megatron.kernels.linear import add_weight_gradient, linear
from megatron.kernels.transfer import to_device

IGNORED = -100
# Logits in one chunk. The CPU wants them to stay in its cache; a GPU wants few, large products. The fused kernels make
# no fp32 copy, so the same memory holds four times as many.
CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27, "fused": 2**29}
_MIN_CHUNK_TOKENS = 256  # each chunk reads the whole weight and rewrites its gradient


class Vocabulary(NamedTuple):
    """This rank's words. Rows of the weight beyond them are padding, and take no probability."""

    words: range
    gather: Callable[[Tensor], Tensor] | None = None  # joins the ranks' tensors along dimension 0


def target_rows(labels: Tensor, device: torch.device) -> Tensor | None:
    """The places, on `device`, of the labels that are not ignored, or None if that is all of them.

    Their number decides the products' shapes, so for labels on a GPU the host has to wait.
    """
    is_target = labels.flatten().long() != IGNORED
    return None if is_target.all() else to_device(is_target.nonzero()[:, 0], device)


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    vocabulary: Vocabulary,
    fused_kernels: bool = True,
    chunk_tokens: int | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """The loss of each token. Backward computes the logits again."""
    plan = plan_chunks(hidden, weight, fused_kernels, chunk_tokens, rows)
    return _TokenLosses.apply(hidden, weight, labels, vocabulary, plan)


def weighted_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    factors: Tensor,
    vocabulary: Vocabulary,
    fused_kernels: bool = True,
    rows: Tensor | None = None,
) -> Tensor:
    """The sum of the losses times `factors`. The gradients are made on the way, so the logits are computed once."""
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        plan = plan_chunks(hidden, weight, fused_kernels, rows=rows)
        return _WeightedLoss.apply(hidden, weight, labels, factors, vocabulary, plan)
    return (token_losses(hidden, weight, labels, vocabulary, fused_kernels, rows=rows) * factors).sum()


class _TorchChunk:
    """The softmax of some tokens, by torch's operators."""

    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary) -> None:
        self.hidden, words = hidden, vocabulary.words
        logits = linear(hidden, weight).to(accumulation_dtype(hidden))
        logits[:, len(words) :] = -torch.inf
        self.live = labels != IGNORED
        self.is_here = (labels >= words.start) & (labels < words.stop)
        self.column = ((labels - words.start) * self.is_here)[:, None]
        target = logits.gather(1, self.column)[:, 0].where(self.is_here, 0)
        # A rank may hold nothing but padding.
        self.peak = logits.amax(1).clamp_(min=torch.finfo(logits.dtype).min)
        self.exponentials = logits.sub_(self.peak[:, None]).exp_()
        self.lse, target = _over_ranks(self.peak + self.exponentials.sum(1).log_(), target, vocabulary)
        self.losses = (self.lse - target).where(self.live, 0)

    def logits_gradient(self, factors: Tensor) -> Tensor:
        """It overwrites the softmax."""
        factors = factors * self.live
        grad = self.exponentials.mul_(((self.peak - self.lse).exp_() * factors)[:, None])
        return grad.scatter_add_(1, self.column, -(factors * self.is_here)[:, None]).to(self.hidden.dtype)


class _KernelChunk:
    """The same by the Triton kernels or the C++ ops. Outside the products a logit is read twice and written once."""

    def __init__(self, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary, is_triton: bool) -> None:
        self.hidden, self.labels, self.is_triton = hidden, labels, is_triton
        self.words = vocabulary.words.start, len(vocabulary.words)
        if is_triton:  # with `out`, autocast leaves the product alone
            self.logits = torch.mm(hidden, weight.T, out=hidden.new_empty(len(hidden), len(weight)))
        else:
            self.logits = linear(hidden, weight).contiguous()
        self.live = labels != IGNORED
        kernels = fused if is_triton else cpp_elementwise
        lse, target = kernels.logsumexp_and_target(self.logits, labels, *self.words)
        self.lse, target = _over_ranks(lse, target, vocabulary)
        self.losses = (self.lse - target).where(self.live, 0)

    def logits_gradient(self, factors: Tensor) -> Tensor:
        kernels = fused if self.is_triton else cpp_elementwise
        kernels.logits_to_gradient(self.logits, self.labels, self.lse, factors * self.live, *self.words)
        return self.logits.to(self.hidden.dtype)


class _Plan(NamedTuple):
    version: str  # "torch", "cpp" or "triton"
    spans: list[slice] | list[Tensor]  # the tokens of each chunk: a stretch, or the places of targets
    skips_tokens: bool

    def new_result(self, hidden: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
        """With a row for each token, which is zero if no chunk is going to fill it."""
        make = hidden.new_zeros if self.skips_tokens else hidden.new_empty
        return make((len(hidden), *shape), dtype=dtype)

    def chunk(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary
    ) -> _TorchChunk | _KernelChunk:
        if self.version == "torch":
            return _TorchChunk(hidden, weight, labels, vocabulary)
        return _KernelChunk(hidden, weight, labels, vocabulary, is_triton=self.version == "triton")

    def fill_hidden_gradient(self, grad_hidden: Tensor, span: slice | Tensor, grad: Tensor, weight: Tensor) -> None:
        """`grad` is that of the chunk's logits. A GPU's product writes straight into a stretch of tokens."""
        if self.version != "triton":
            grad_hidden[span] = linear(grad, weight.T).to(grad_hidden.dtype)
        elif isinstance(span, slice):
            torch.mm(grad, weight, out=grad_hidden[span])
        else:
            grad_hidden[span] = torch.mm(grad, weight, out=grad.new_empty(len(grad), weight.size(1)))

    def add_to_weight_gradient(self, total: Tensor | None, grad: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        """The weight's gradient so far plus this chunk's."""
        if self.version != "triton":
            return add_weight_gradient(_zero_gradient(weight) if total is None else total, grad, hidden)
        result = weight.new_empty(weight.shape, dtype=torch.float32) if total is None else total
        _add_product(result, grad.T, hidden, 0.0 if total is None else 1.0)
        return result


def plan_chunks(
    hidden: Tensor, weight: Tensor, fused_kernels: bool, chunk_tokens: int | None = None, rows: Tensor | None = None
) -> _Plan:
    is_fused = fused_kernels and fused.serves(hidden, weight) and hidden.dtype == weight.dtype
    version = "torch"
    if is_fused:
        version = "triton"
    elif fused_kernels and cpp_elementwise.serves(hidden, weight):
        version = "cpp"
    if not torch.compiler.is_compiling():
        usage.record("loss", version)
    # Ranks must cut alike, and they do: all have the same labels, and the same number of rows of the weight.
    fitting = CHUNK_LOGITS.get("fused" if is_fused else hidden.device.type, 0) // len(weight)
    if is_fused:
        fitting -= fitting % _MIN_CHUNK_TOKENS  # whole tiles of the matrix products
    size = chunk_tokens or max(_MIN_CHUNK_TOKENS, fitting)
    if rows is not None:
        return _Plan(version, [rows[start : start + size] for start in range(0, len(rows), size)], skips_tokens=True)
    return _Plan(version, [slice(start, start + size) for start in range(0, len(hidden), size)], skips_tokens=False)


def _over_ranks(lse: Tensor, target: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """The logsumexp and the label's logit over the whole vocabulary, from those over this rank's words."""
    if vocabulary.gather is None:
        return lse, target
    ranks = vocabulary.gather(torch.stack([lse, target])[None])
    return ranks[:, 0].logsumexp(0), ranks[:, 1].sum(0)


# An operator of our own, because the fake tensors of torch 2.11 fail on `addmm` with `out_dtype`.
@torch.library.custom_op("lockstep::addmm_", mutates_args=("total",))
def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: float) -> None:
    """The fp32 `total` becomes `beta * total + left @ right`, within the product. With a `beta` of 0 it is not read."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)
    else:  # torch has `out_dtype` only on a GPU
        total.addmm_(left.float(), right.float(), beta=beta)


@_add_product.register_fake
def _(total: Tensor, left: Tensor, right: Tensor, beta: float) -> None:
    return None


def _zero_gradient(weight: Tensor) -> Tensor:
    return weight.new_zeros(weight.shape, dtype=accumulation_dtype(weight))


def unit_of(factors: Tensor) -> Tensor:
    """Factors of about 1 keep half precision from underflowing before the loss scale has been applied."""
    return torch.cat([factors.abs(), factors.new_full((1,), torch.finfo(factors.dtype).tiny)]).max()


class Gradients:
    """One pass over the chunks. It gives the losses, and the gradients of their weighted sum divided by `unit`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        factors: Tensor,
        vocabulary: Vocabulary,
        plan: _Plan,
        unit: Tensor | None = None,
        grad_weight: Tensor | None = None,
        *,
        trains_weight: bool,
    ) -> None:
        """A pass that continues an earlier one gets its `unit`, and adds to its `grad_weight`."""
        dtype = accumulation_dtype(hidden)
        self.losses = plan.new_result(hidden, dtype=dtype)
        self.hidden = plan.new_result(hidden, hidden.size(1), dtype=hidden.dtype)
        factors = factors.to(dtype)
        self.unit = unit_of(factors) if unit is None else unit
        for span in plan.spans:
            chunk = plan.chunk(hidden[span], weight, labels[span], vocabulary)
            self.losses[span] = chunk.losses
            grad = chunk.logits_gradient(factors[span] / self.unit)
            plan.fill_hidden_gradient(self.hidden, span, grad, weight)
            if trains_weight:
                grad_weight = plan.add_to_weight_gradient(grad_weight, grad, chunk.hidden, weight)
            del chunk, grad  # or these logits would stay while the next ones are made
        if trains_weight and grad_weight is None:
            grad_weight = _zero_gradient(weight)  # a rank without targets still takes part in ZeRO's reductions
        self.weight = grad_weight


def scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad * scale` in this dtype, which a GPU makes in one pass."""
    # A 0-d factor would be rounded to the other operand's dtype, where a loss scale overflows.
    return torch.mul(grad, scale.view(1, 1), out=grad.new_empty(grad.shape, dtype=dtype))


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, vocabulary: Vocabulary, plan: _Plan
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.vocabulary, ctx.plan = vocabulary, plan
        losses = plan.new_result(hidden, dtype=accumulation_dtype(hidden))
        for span in plan.spans:
            losses[span] = plan.chunk(hidden[span], weight, labels[span], vocabulary).losses
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        grads = Gradients(hidden, weight, labels, grad, ctx.vocabulary, ctx.plan, trains_weight=ctx.needs_input_grad[1])
        if grads.weight is None:
            grad_weight = None
        elif weight.is_cpu or weight.dtype == grads.weight.dtype:  # the CPU would make an fp32 copy before it casts
            grad_weight = grads.weight.mul_(grads.unit)
        else:
            grad_weight = scaled(grads.weight, grads.unit, weight.dtype)
        return scaled(grads.hidden, grads.unit, hidden.dtype), grad_weight, None, None, None


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        factors: Tensor,
        vocabulary: Vocabulary,
        plan: _Plan,
    ) -> Tensor:
        grads = Gradients(hidden, weight, labels, factors, vocabulary, plan, trains_weight=ctx.needs_input_grad[1])
        ctx.save_for_backward(grads.hidden, grads.weight, grads.unit, grads.losses)
        ctx.weight_dtype = weight.dtype
        return (grads.losses * factors).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, unit, losses = ctx.saved_tensors
        grad_hidden = scaled(grad_hidden, grad * unit, grad_hidden.dtype)
        if grad_weight is not None:
            grad_weight = scaled(grad_weight, grad * unit, ctx.weight_dtype)
        return grad_hidden, grad_weight, None, losses * grad, None, None
