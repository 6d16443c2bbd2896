"""The norms, SwiGLU, rotary positions and cross-entropy by ops/cpu/elementwise.h, each in one pass over memory.

The functions are those of `fused`, which serves a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels import native
from megatron.kernels.native import with_unit_stride

_NORM_PARTS = 64  # each sums the parameters' gradients over its own rows, so the result does not depend on the threads


def serves(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the ops take these tensors. They leave a compiled graph to the compiler."""
    if torch.compiler.is_compiling():
        return False
    tensors = [tensor for tensor in (first, *others) if tensor is not None]
    return all(native.takes_on_cpu(tensor) and tensor.dtype == first.dtype for tensor in tensors)


def add_and_normalize(
    hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The residual stream `hidden + update`, and its norm: LayerNorm, or RMSNorm if there is no bias.

    Without an update the stream is a view of `hidden`. Going on from that view saves an addition in backward.
    """
    return _Norm.apply(hidden, update, weight, bias, epsilon)


def normalize(hidden: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return add_and_normalize(hidden, None, weight, bias, epsilon)[1]


def swiglu(features: Tensor) -> Tensor:
    return _SwiGLU.apply(features)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [s, b, heads, d], and the tables are fp32 of [s, b or 1, 1, n]."""
    return _Rotate.apply(heads, cos, sin, 1.0)


def logsumexp_and_target(logits: Tensor, labels: Tensor, first_word: int, words: int) -> tuple[Tensor, Tensor]:
    """For each row, the logsumexp of its first `words` logits, and its label's logit or 0 if that is not among them."""
    lse, target = logits.new_empty(2, len(logits), dtype=torch.float32)
    _cross_entropy(logits, labels, first_word, words, lse=lse, target=target, factors=None)
    return lse, target


def logits_to_gradient(
    logits: Tensor, labels: Tensor, lse: Tensor, factors: Tensor, first_word: int, words: int
) -> None:
    """Overwrites the logits with the gradient of the losses times `factors`."""
    lse, factors = lse.float().contiguous(), factors.float().contiguous()
    _cross_entropy(logits, labels, first_word, words, lse=lse, target=None, factors=factors)


def _cross_entropy(logits: Tensor, labels: Tensor, first_word: int, words: int, **tensors: Tensor | None) -> None:
    sizes = {"rows": len(logits), "columns": logits.size(1), "first_word": first_word, "words": words}
    native.Call("CrossEntropy", logits, logits=logits, labels=labels.long().contiguous(), **sizes, **tensors).on_cpu()


def _as_rows(tensor: Tensor) -> Tensor:
    return with_unit_stride(tensor.reshape(-1, tensor.size(-1)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        rows, normed = _as_rows(hidden), hidden.new_empty(hidden.shape)
        stream = hidden if update is None else hidden.new_empty(hidden.shape)
        statistics = rows.new_empty(len(rows), 2, dtype=torch.float32)
        native.Call(
            "NormForward",
            hidden,
            rows=len(rows),
            width=rows.size(1),
            epsilon=epsilon,
            hidden=rows,
            update=None if update is None else _as_rows(update),
            weight=with_unit_stride(weight),
            bias=None if bias is None else with_unit_stride(bias),
            stream=None if update is None else _as_rows(stream),
            normed=_as_rows(normed),
            statistics=statistics,
        ).on_cpu()
        ctx.save_for_backward(stream, weight, statistics)
        ctx.has_bias, ctx.epsilon = bias is not None, epsilon
        ctx.set_materialize_grads(False)
        return stream, normed

    @staticmethod
    def backward(ctx: Any, grad_stream: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [grad_stream, grad_stream, None, None, None]
        if grad_normed is not None and torch.is_grad_enabled():  # `create_graph=True`
            stream, weight, _ = ctx.saved_tensors
            grad_hidden, grad_weight, grad_bias = _norm_gradients(
                grad_normed, stream, weight, ctx.has_bias, ctx.epsilon
            )
            if grad_stream is not None:
                grad_hidden = grad_hidden + grad_stream
            grads = [grad_hidden, grad_hidden, grad_weight, grad_bias, None]
        elif grad_normed is not None:
            stream, weight, statistics = ctx.saved_tensors
            grad_hidden, parts = stream.new_empty(stream.shape), min(_NORM_PARTS, len(statistics))
            partial_sums = statistics.new_empty(parts, 2, len(weight))
            native.Call(
                "NormBackward",
                stream,
                rows=len(statistics),
                width=len(weight),
                parts=parts,
                has_bias=ctx.has_bias,
                stream=_as_rows(stream),
                weight=with_unit_stride(weight),
                statistics=with_unit_stride(statistics),
                grad_normed=_as_rows(grad_normed),
                grad_stream=None if grad_stream is None else _as_rows(grad_stream),
                grad_hidden=_as_rows(grad_hidden),
                partial_sums=partial_sums,
            ).on_cpu()
            grad_weight, grad_bias = partial_sums.sum(0).to(weight.dtype)
            grads = [grad_hidden, grad_hidden, grad_weight, grad_bias, None]
        return tuple(grad if is_needed else None for grad, is_needed in zip(grads, ctx.needs_input_grad, strict=True))


def _norm_gradients(
    grad: Tensor, stream: Tensor, weight: Tensor, has_bias: bool, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the stream, the weight and the bias, in fp32 and by operators that autograd can differentiate again."""

    def centre(rows: Tensor) -> Tensor:
        return rows - rows.mean(1, keepdim=True) if has_bias else rows

    grad, centred = _as_rows(grad).float(), centre(_as_rows(stream).float())
    factor = (centred.square().mean(1, keepdim=True) + epsilon).rsqrt()
    unit, scaled = centred * factor, grad * weight
    grad_stream = (centre(scaled) - unit * (scaled * unit).mean(1, keepdim=True)) * factor
    return grad_stream.view(stream.shape), (grad * unit).sum(0), grad.sum(0)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return _swiglu_into(features.new_empty(*features.shape[:-1], features.size(-1) // 2), features, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (features,) = ctx.saved_tensors
        return _swiglu_into(features.new_empty(features.shape), features, _as_rows(grad))


def _swiglu_into(output: Tensor, features: Tensor, grad: Tensor | None) -> Tensor:
    rows = _as_rows(features)
    sizes = {"rows": len(rows), "width": rows.size(1) // 2}
    native.Call("SwiGLU", rows, features=rows, grad=grad, output=_as_rows(output), **sizes).on_cpu()
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        ctx.angles = cos, sin, -direction
        output = heads.new_empty(heads.shape)
        tokens, batch, count, size = heads.shape
        cos, sin = (with_unit_stride(table).expand(tokens, batch, 1, -1) for table in (cos, sin))
        sizes = {"tokens": tokens, "batch": batch, "heads": count, "size": size, "turned": cos.size(3)}
        tensors = {"input": with_unit_stride(heads), "output": output, "cos": cos, "sin": sin}
        native.Call("Rotary", heads, direction=direction, **sizes, **tensors).on_cpu()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.angles), None, None, None
