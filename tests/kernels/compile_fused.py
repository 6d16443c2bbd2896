"""Compiles the fused kernels at an 8B Llama's sizes for a GPU that is not there. Prints one JSON line for each binary.

It replaces Triton's driver, so it runs as a process of its own.
"""

import json
import re
import sys

import torch

from megatron.kernels import fused
from megatron.kernels.fused import triton_kernels
from tests.kernels.compile_triton import CompileOnly, pretend_gpu

KERNELS = (
    "swiglu_forward",
    "swiglu_backward",
    "rotary",
    "norm_forward",
    "norm_backward",
    "norm_parameter_gradients",
    "logsumexp_and_target",
    "logits_to_gradient",
)


def both_ways(function, *inputs):
    outputs = function(*(tensor.requires_grad_() for tensor in inputs))
    torch.autograd.grad(outputs, inputs, [torch.empty_like(output) for output in outputs])


def llama(length, batch, dtype):
    def new(*shape):
        return torch.empty(length, batch, *shape, dtype=dtype)

    table, weight = torch.empty(length, 1, 1, 64), torch.empty(4096, dtype=dtype)
    both_ways(lambda features: [fused.swiglu(features)], new(2 * 14336))
    both_ways(lambda heads: fused.rotate(heads[:, :, :32], heads[:, :, 32:40], table, table), new(48, 128))
    both_ways(lambda *tensors: fused.add_and_normalize(*tensors, None, 1e-5), new(4096), new(4096), weight)
    logits, labels = new(128256).flatten(0, 1), torch.zeros(length * batch, dtype=torch.long)
    lse, _ = fused.logsumexp_and_target(logits, labels, batch, 128256 - length)
    fused.logits_to_gradient(logits, labels, lse, lse, batch, 128256 - length)


def others(dtype):
    """The branches that a Llama does not take, at odd sizes and strides."""
    rows, vector, table = torch.empty(40, 3, dtype=dtype).T, torch.empty(40), torch.empty(3, 1, 1, 5)
    both_ways(lambda *tensors: [fused.normalize(*tensors, 1e-5)], rows, vector, vector.clone())
    both_ways(lambda *tensors: fused.add_and_normalize(*tensors, 1e-5), rows.float(), rows, vector, vector.clone())
    both_ways(lambda *tensors: [fused.normalize(*tensors, None, 1e-5)], torch.empty(2, 16384), torch.empty(16384))
    both_ways(lambda *tensors: [fused.normalize(*tensors, None, 1e-5)], torch.empty(2, 1), torch.empty(1))
    both_ways(lambda features: [fused.swiglu(features)], rows)
    both_ways(lambda heads: fused.rotate(heads, heads, table, table), rows[:, None, None])
    lse, _ = fused.logsumexp_and_target(rows.detach(), torch.arange(3), 0, 37)
    fused.logits_to_gradient(rows.detach(), torch.arange(3), lse, lse, 0, 37)


def main(generation, dtype, with_others):
    pretend_gpu(generation)
    kernels = {name: CompileOnly(getattr(triton_kernels, name)) for name in KERNELS}
    vars(triton_kernels).update(kernels)
    for length, batch in [(16, 2), (3, 1), (1, 1)]:
        llama(length, batch, dtype)
    for name, kernel in kernels.items():
        for binary in kernel.compiled.values():
            ptx = binary.asm["ptx"]
            has_wide_loads = bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx))
            print(json.dumps([name, has_wide_loads, bool(re.search(r"\b(atom|red)\.", ptx))]), flush=True)
    if with_others:
        others(dtype)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), "others" in sys.argv[3:])
