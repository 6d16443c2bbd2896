"""A few rows times a matrix, with the elementwise work before and after it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import native, usage
from megatron.kernels.elementwise import geglu, normalize, swiglu, zero_centred_gain
from megatron.kernels.native import Bound

MAX_ROWS = 32  # beyond this the product is bound by arithmetic, which is BLAS's trade


class Prologue(NamedTuple):
    """What happens to the rows first: "layernorm", "rmsnorm", an activation as the config names it, or "none"."""

    name: str = "none"
    weight: Tensor | None = None  # a norm's
    bias: Tensor | None = None
    epsilon: float = 0.0
    fused_kernels: bool = True  # whether torch's version may use the Triton kernels
    is_zero_centred: bool = False  # whether a norm multiplies by 1 + weight

    @property
    def is_gated(self) -> bool:
        return self.name in ("swiglu", "geglu", "geglu_tanh")

    @property
    def is_in_ops(self) -> bool:
        """Whether the compiled product can compute it."""
        return not self.is_zero_centred and not self.name.startswith("geglu")

    def __call__(self, rows: Tensor) -> Tensor:
        if self.weight is not None:
            bias = self.bias if self.name == "layernorm" else None
            gain = zero_centred_gain(self.weight, bias) if self.is_zero_centred else self.weight
            if self.name == "layernorm" and bias is None:  # `normalize` would take it for RMSNorm
                return F.layer_norm(rows, gain.shape, gain, None, self.epsilon)
            return normalize(rows, gain, bias, self.epsilon, self.fused_kernels)
        if self.name == "swiglu":
            return swiglu(rows, self.fused_kernels)
        if self.name == "none":
            return rows
        approximate = "tanh" if self.name.endswith("_tanh") else "none"
        return geglu(rows, approximate) if self.is_gated else F.gelu(rows, approximate=approximate)


def bind_linear(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    prologue: Prologue = Prologue(),  # noqa: B008
    *,
    accumulates: bool = False,
) -> Bound:
    """`output` becomes, or with `accumulates` grows by, `prologue(rows) @ weight.T + bias`."""
    outputs, inputs = weight.shape
    shapes = [
        (rows, (len(output), inputs * (2 if prologue.is_gated else 1))),
        (output, (len(rows), outputs)),
        (bias, (outputs,)),
        (prologue.weight, (inputs,)),
        (prologue.bias, (inputs,)),
    ]
    for tensor, shape in shapes:
        if tensor is not None and tensor.shape != shape:
            raise UsageError(f"a weight of shape {[outputs, inputs]} goes with {list(shape)}, not {list(tensor.shape)}")
    if prologue.name.endswith("norm") != (prologue.weight is not None):
        raise UsageError(f"the prologue is {prologue.name}; a norm needs a weight, and nothing else takes one")

    if _suits_ops(rows, weight, bias, output, prologue.weight, prologue.bias):
        if not prologue.is_in_ops:
            return _bind_after_prologue(rows, weight, bias, output, prologue, accumulates)
        tensors = {"input": rows, "weight": weight, "bias": bias, "output": output}
        norm = {"norm_weight": prologue.weight, "norm_bias": prologue.bias, "epsilon": prologue.epsilon}
        sizes = {"rows": len(rows), "inputs": inputs, "outputs": outputs}
        kind = getattr(native.ops.Prologue, prologue.name)
        usage.record("decode linear", "cpp")
        return native.Call("Linear", rows, prologue=kind, accumulates=accumulates, **tensors, **norm, **sizes).on_cpu

    def with_torch() -> None:
        if accumulates:
            output.addmm_(prologue(rows), weight.T)
            if bias is not None:
                output.add_(bias)
        elif bias is None:
            torch.mm(prologue(rows), weight.T, out=output)
        else:
            torch.addmm(bias, prologue(rows), weight.T, out=output)

    usage.record("decode linear", "torch")
    return with_torch


def _bind_after_prologue(
    rows: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor, prologue: Prologue, accumulates: bool
) -> Bound:
    """The compiled product, on rows that a separate call has prepared."""
    prepared = rows.new_empty(len(rows), weight.size(1))
    multiply = bind_linear(prepared, weight, bias, output, accumulates=accumulates)

    def in_two_calls() -> None:
        prepared.copy_(prologue(rows))
        multiply()

    return in_two_calls


def linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, and faster for a few rows on the CPU with gradients off."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return F.linear(features, weight, bias)
    if not _suits_ops(features, weight, bias):
        return F.linear(features, weight, bias)
    rows = features.flatten(0, -2)
    output = rows.new_empty(len(rows), len(weight))
    bind_linear(rows, weight, bias, output)()
    return output.view(*features.shape[:-1], len(weight))


def _suits_ops(rows: Tensor, *others: Tensor | None) -> bool:
    return rows.is_cpu and rows.dim() > 1 and rows.shape[:-1].numel() <= MAX_ROWS and native.reads(rows, *others)
