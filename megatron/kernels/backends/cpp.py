"""Our own flash attention for the CPU, in ops/cpu/flash.h. It takes the whole mask, and skips what that hides."""

import math
from typing import Any

import torch
from torch import Tensor

from megatron.kernels import native
from megatron.kernels.backends.base import Gradients, Request
from megatron.kernels.mask import Mask
from megatron.kernels.native import with_unit_stride

FEWEST_QUERIES = 8  # each lane of a vector holds a query, so torch's kernel is faster for fewer
_NO_WINDOW = 2**60
_LEAST_BUSY_SHARE = 0.9  # of the threads, in the backward pass


class Cpp:
    name = "cpp"

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU, and the device is {device.type}"
        return native.MISSING

    def supports(self, query: Tensor, key: Tensor, mask: Mask) -> bool:
        """A user's own `torch.compile` cannot trace the op. `--compile` calls attention outside its graph."""
        return not torch.compiler.is_compiling() and native.takes_on_cpu(query) and mask.explicit is None

    def forward(self, request: Request, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32)
        native.Call("FlashForward", query, **_fields(request, query, key, value, output, lse)).on_cpu()
        return output, lse

    def backward(
        self, request: Request, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        splits = _count_splits(key.size(1) * key.size(2), torch.get_num_threads())
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = (key.new_empty(splits * len(key), *key.shape[1:], dtype=torch.float32) for _ in range(2))
        fields = _fields(request, query, key, value, output.to(query.dtype), lse.float())
        grads = {"grad_query": grad_query, "grad_key": grad_key, "grad_value": grad_value}
        native.Call(
            "FlashBackward", query, grad=with_unit_stride(grad.to(query.dtype)), splits=splits, **grads, **fields
        ).on_cpu()
        if splits > 1:
            grad_key, grad_value = (parts.view(splits, *key.shape).sum(0) for parts in (grad_key, grad_value))
        return grad_query, grad_key.to(key.dtype), grad_value.to(key.dtype)


def _count_splits(key_value_heads: int, threads: int) -> int:
    """Into how many tasks to cut the queries of each K/V head of the batch. Each task needs gradients of its own."""
    splits = 1
    while True:
        rounds = key_value_heads * splits / threads
        if rounds / math.ceil(rounds) >= _LEAST_BUSY_SHARE:
            return splits
        splits += 1


def _fields(request: Request, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor) -> dict[str, Any]:
    mask = request.mask
    tensors = {"query": query, "key": key, "value": value, "output": output, "lse": lse}
    segments = {"query_segments": mask.query_segments, "key_segments": mask.key_segments}
    return {
        "queries": len(query),
        "keys": len(key),
        "batch": query.size(1),
        "heads": query.size(2),
        "key_value_heads": key.size(2),
        "size": query.size(3),
        "scale": request.scale,
        "causal": mask.causal,
        "query_offset": mask.query_offset,
        "window": _NO_WINDOW if mask.window is None else min(mask.window, _NO_WINDOW),
        **{name: with_unit_stride(tensor) for name, tensor in tensors.items()},
        **{
            name: None if ids is None else with_unit_stride(ids.to("cpu", torch.int64))
            for name, ids in segments.items()
        },
    }
