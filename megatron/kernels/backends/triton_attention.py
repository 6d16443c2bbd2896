"""Our own fused attention: chooses a configuration of the Triton kernels and launches it."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.backends.base import Gradients, Request, needs_gpu
from megatron.kernels.backends.walks import Walks
from megatron.kernels.mask import Mask

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_HEAD = 256


class Launch(NamedTuple):
    block: int  # tokens that a program owns
    step: int  # tokens of the other side that it takes at a time
    warps: int
    stages: int


KERNELS = ("forward", "backward_queries", "backward_keys")
# By (GPU generation, bytes of an element, padded head size), for each of KERNELS. Only Hopper gets the larger blocks:
# the others must fit the 99 KB of shared memory that the smallest Ampere has.
LAUNCHES = {
    (9, 2, 64): (Launch(128, 64, 4, 3), Launch(128, 64, 8, 3), Launch(64, 64, 4, 3)),
    (9, 2, 128): (Launch(128, 128, 8, 3), Launch(128, 64, 8, 3), Launch(128, 32, 8, 3)),
    (9, 2, 256): (Launch(128, 32, 8, 3), Launch(64, 32, 4, 2), Launch(64, 32, 8, 2)),
    (9, 4, 256): (Launch(16, 16, 8, 1),) * 3,
    (8, 2, 64): (Launch(128, 64, 4, 3), Launch(128, 32, 4, 3), Launch(64, 32, 4, 3)),
    (8, 2, 128): (Launch(128, 64, 8, 2), Launch(64, 32, 4, 3), Launch(64, 32, 4, 2)),
    (8, 2, 256): (Launch(64, 32, 4, 2), Launch(32, 32, 8, 2), Launch(32, 32, 8, 2)),
    (8, 4, 256): (Launch(16, 16, 8, 1),) * 3,
}


class Triton:
    name = "triton"

    def unavailable(self, device: torch.device) -> str | None:
        if find_spec("triton") is None:
            return "Triton is not installed (pip install triton)"
        if _is_interpreted():
            return _interpreter_fault()
        if reason := needs_gpu(device, 8):
            return f"{reason} (TRITON_INTERPRET=1 runs it on the CPU, slowly)"
        return None

    def refusal(self, dtype: torch.dtype | None, head_size: int | None) -> str | None:
        if dtype is not None and dtype not in DTYPES:
            return f"it takes fp16, bf16 and fp32, not {dtype}"
        if dtype == torch.bfloat16 and _is_interpreted():
            return "Triton's interpreter (TRITON_INTERPRET=1) computes bf16 wrongly, though not fp16 or fp32"
        if head_size is not None and head_size > LARGEST_HEAD:
            return f"it takes head sizes up to {LARGEST_HEAD}, not {head_size}"
        return None

    def supports(self, query: Tensor, key: Tensor, mask: Mask) -> bool:
        return mask.explicit is None

    def forward(self, request: Request, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        queries, batch, heads, size = query.shape
        inputs = [_aligned(tensor) for tensor in (query, key, value)]
        output = query.new_empty(inputs[0].shape)
        lse = query.new_empty(batch, heads, queries, dtype=torch.float32)
        _launch("forward", request, [*inputs, output], [lse])
        return output[..., :size], lse.movedim(2, 0)

    def backward(
        self, request: Request, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        *inputs, output = (_aligned(tensor.to(query.dtype)) for tensor in (query, key, value, grad, output))
        grad_query, grad_key, grad_value = (tensor.new_empty(tensor.shape) for tensor in inputs[:3])
        lse = lse.movedim(0, 2).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        per_query = [lse, torch.empty_like(lse)]
        _launch("backward_queries", request, [*inputs, output, grad_query], per_query)
        _launch("backward_keys", request, [*inputs, grad_key, grad_value], per_query)
        size = query.size(3)
        return grad_query[..., :size], grad_key[..., :size], grad_value[..., :size]


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _interpreter_fault() -> str | None:
    """It turns a loop's bound into an int in a way that NumPy no longer allows."""
    triton, numpy = (tuple(map(int, import_module(name).__version__.split(".")[:2])) for name in ("triton", "numpy"))
    if triton <= (3, 6) and numpy >= (2, 4):
        return "the interpreter of Triton 3.6 fails with NumPy 2.4 and later (upgrade Triton, or install 'numpy<2.4')"
    return None


def _generation(tensor: Tensor) -> int:
    return 9 if tensor.is_cuda and torch.cuda.get_device_capability(tensor.device)[0] == 9 else 8


def _launch(name: str, request: Request, tensors: list[Tensor], per_query: list[Tensor]) -> None:
    from megatron.kernels.backends import triton_kernels

    query, key = tensors[:2]
    queries, batch, heads, size = query.shape
    keys, _, groups, _ = key.shape
    family = (_generation(query), query.element_size())
    width = min(entry[2] for entry in LAUNCHES if entry[:2] == family and entry[2] >= size)
    block, step, warps, stages = LAUNCHES[*family, width][KERNELS.index(name)]

    mask, dropout, of_keys = request.mask, request.dropout, name == "backward_keys"
    plan = ("walks", batch, queries, keys)
    if plan not in mask.plans:
        mask.plans[plan] = Walks(mask, batch, queries, keys, query.device)
    walks = mask.plans[plan]
    probability, seed = (dropout.probability, dropout.seed) if dropout else (0.0, 0)
    # Only the code for edges drops weights, which keeps the inner loop free of it.
    table = walks.table(of_keys, block, step, all_edges=probability > 0)
    programs = batch * table.size(1) * (groups if of_keys else heads)
    mask_arguments = table, walks.query_labels, walks.key_labels, walks.nearest, walks.farthest
    sizes = queries, keys, heads, heads // groups, size
    kept_scale = 1 / (1 - probability) if probability < 1 else 0.0
    dropout_arguments = seed % 2**31, (seed >> 31) % 2**31, round(probability * 2**24), kept_scale
    with torch.cuda.device_of(query):
        getattr(triton_kernels, name)[(programs,)](
            *map(_view, tensors),
            *per_query,
            *mask_arguments,
            *sizes,
            float(request.scale),
            *dropout_arguments,
            BLOCK=block,
            STEP=step,
            WIDTH=width,
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=True,
        )


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *(tensor.stride(dim) if tensor.size(dim) > 1 else 0 for dim in range(3))


def _aligned(tensor: Tensor) -> Tensor:
    """Triton loads whole vectors only along multiples of 16. Slices of the fused projection pass as they are."""
    if tensor.size(3) % 16:
        tensor = F.pad(tensor, (0, -tensor.size(3) % 16))
    if tensor.stride(3) == 1 and not any(number % 16 for number in (tensor.data_ptr(), *_view(tensor)[1:])):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)
