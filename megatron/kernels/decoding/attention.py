"""Decode attention: one call turns the new query and key, appends to the cache, and attends."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.errors import UsageError
from megatron.kernels import native, usage
from megatron.kernels.decoding.mask import StepMask
from megatron.kernels.elementwise import rotate_both
from megatron.kernels.native import Bound

# What --attention-backend means here. The CUDA op has not been measured, so "auto" leaves a GPU to torch.
_VERSIONS = {
    "auto": {"cpu": "cpp"},
    "triton": {"cpu": "cpp", "cuda": "cuda"},
    "torch": {},
    "reference": {},
    "cpp": {"cpu": "cpp"},
    "cuda": {"cuda": "cuda"},
}
_KEYS_PER_SPLIT = 64  # at least, on a GPU


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    length: int,
    *,
    rotation: tuple[Tensor, Tensor] | None = None,
    visible: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`bind_attention`, run once, on a cache that holds `length` tokens. It gives [b, heads, d], and no gradients."""
    if not 0 <= length < len(keys):
        raise UsageError(f"the cache has room for {len(keys)} tokens, so it cannot take one after {length}")
    output, held = query.new_empty(query.shape), torch.tensor([length], device=query.device)
    tensors = query, key, value, keys[: length + 1], values[: length + 1], held, output
    visible = None if visible is None else visible[:, : length + 1]
    bind_attention(*tensors, rotation=rotation, visible=visible, window=window, scale=scale, backend=backend)()
    return output


def bind_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Tensor,
    output: Tensor,
    *,
    rotation: tuple[Tensor, Tensor] | None = None,
    visible: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    backend: str = "auto",
    fused_kernels: bool = True,
    masks: dict[int, StepMask] | None = None,
) -> Bound:
    """The new token's `query` and `output` are [b, heads, d], and its `key` and `value` [b, K/V heads, d].

    The cache, `keys` and `values`, is [capacity, b, K/V heads, d]. The new token goes to the place that the one int64
    of `length` names. `rotation` is cos and sin in fp32, each [b or 1, rotating channels / 2], and `visible` is
    boolean, [b, capacity]. torch's version reads the hidden places too, so they must be finite.

    Calls that have the same `length`, `visible` and dtype, and always run in the order in which they were bound, may be
    given one dictionary `masks`, empty at first. torch's version then makes each window's mask only once in a step.
    """
    if query.dim() != 3 or keys.dim() != 4 or not keys.size(2) or query.size(1) % keys.size(2):
        raise UsageError(
            f"decode attention got a query of {list(query.shape)} and a cache of {list(keys.shape)}; it needs "
            "[b, heads, d] and [capacity, b, K/V heads, d], with heads a multiple of K/V heads"
        )
    if backend not in _VERSIONS or (window is not None and window < 1):
        raise UsageError(f"backend {backend!r} must be one of {', '.join(_VERSIONS)}, and window {window} positive")
    cos, sin = (table.expand(len(query), -1) for table in rotation) if rotation else (None, None)
    tensors = query, key, value, keys, values, length, output, cos, sin, visible
    problem = _Problem(*tensors, window or len(keys), query.size(2) ** -0.5 if scale is None else scale)
    problem.check()
    version = _version(backend, query.device)
    if version == "cpp" and problem.suits_ops:
        usage.record("decode attention", "cpp")
        return problem.call().on_cpu
    if version == "cuda" and problem.suits_cuda_op:
        usage.record("decode attention", "cuda")
        return problem.call(splits=problem.cuda_splits()).on_cuda
    usage.record("decode attention", "torch")
    masks = {} if masks is None else masks
    is_first = problem.window not in masks
    if is_first:
        masks[problem.window] = StepMask(length, visible, problem.window, keys)
    mask = masks[problem.window]

    def with_torch() -> None:
        if is_first:
            mask.update()
        problem.with_torch(mask, fused_kernels)

    return with_torch


def _version(backend: str, device: torch.device) -> str:
    """One that cannot run here is refused, except that torch may stand in for C++ that was not asked for by name."""
    default = backend if backend in ("cpp", "cuda") else "torch"
    version = _VERSIONS[backend].get(device.type, default)
    reason = native.availability(device)[version]
    if reason and version in (backend, "cuda"):
        raise UsageError(f"the {version} version of decode attention is not available: {reason}")
    return version


@dataclass(frozen=True)
class _Problem:
    """The arguments of one bound call, under the names that the compiled op gives them."""

    query: Tensor
    key: Tensor
    value: Tensor
    keys: Tensor
    values: Tensor
    length: Tensor
    output: Tensor
    cos: Tensor | None
    sin: Tensor | None
    visible: Tensor | None
    window: int
    scale: float

    @property
    def turned(self) -> int:
        """How many pairs of channels rotate."""
        return 0 if self.cos is None else self.cos.size(1)

    def check(self) -> None:
        """The ops would write out of bounds rather than complain."""
        batch, _, size = self.query.shape
        capacity, _, heads, _ = self.keys.shape
        dtype, pairs = self.query.dtype, min(self.turned, size // 2)
        wanted = {
            "key": ((batch, heads, size), dtype),
            "value": ((batch, heads, size), dtype),
            "keys": ((capacity, batch, heads, size), dtype),
            "values": ((capacity, batch, heads, size), dtype),
            "cos": ((batch, pairs), torch.float32),
            "sin": ((batch, pairs), torch.float32),
            "output": (tuple(self.query.shape), dtype),
            "visible": ((batch, capacity), torch.bool),
            "length": ((1,), torch.int64),
        }
        for name, (shape, kind) in wanted.items():
            given = getattr(self, name)
            if given is not None and (given.shape, given.dtype, given.device) != (shape, kind, self.query.device):
                raise UsageError(
                    f"decode attention's {name} is {list(given.shape)} {given.dtype} on {given.device}, "
                    f"not {list(shape)} {kind} on {self.query.device}"
                )

    @property
    def suits_ops(self) -> bool:
        tables = [table for table in (self.cos, self.sin, self.visible) if table is not None]
        is_readable = native.reads(self.query, self.key, self.value, self.keys, self.values, self.output)
        return is_readable and all(table.stride(1) == 1 for table in tables)

    @property
    def suits_cuda_op(self) -> bool:
        """It reads the cache eight channels at a time."""
        size, cache = self.query.size(2), (self.keys, self.values)
        is_aligned = all(each.data_ptr() % 16 == 0 and not any(s % 8 for s in each.stride()[:3]) for each in cache)
        return self.suits_ops and is_aligned and size % 8 == 0 and size <= 256

    def cuda_splits(self) -> int:
        """Into how many parts the CUDA op cuts the keys: enough to fill the GPU, but none of them too short."""
        processors = torch.cuda.get_device_properties(self.query.device).multi_processor_count
        wanted = math.ceil(4 * processors / (len(self.query) * self.key.size(1)))
        most = min(self.window, len(self.keys)) // _KEYS_PER_SPLIT
        return max(1, min(wanted, most))

    def call(self, splits: int = 0) -> native.Call:
        batch, heads, size = self.query.shape
        capacity, _, key_value_heads, _ = self.keys.shape
        sizes = {"batch": batch, "heads": heads, "key_value_heads": key_value_heads, "size": size, "capacity": capacity}
        partials = self.query.new_empty(batch, heads, splits, size + 2, dtype=torch.float32) if splits else None
        return native.Call(
            "Attention", self.query, **vars(self), **sizes, turned=self.turned, partials=partials, splits=splits
        )

    @torch.no_grad()
    def with_torch(self, mask: StepMask, fused_kernels: bool) -> None:
        query, key = self.query[None], self.key[None]
        if self.cos is not None and self.sin is not None:
            query, key = rotate_both(query, key, self.cos[None, :, None], self.sin[None, :, None], fused_kernels)
        self.keys.index_copy_(0, self.length, key)
        self.values.index_copy_(0, self.length, self.value[None])
        # The queries that share a K/V head become rows of one matrix, so that the cache is not repeated.
        groups = (key.size(2), -1)
        grouped = query[0].contiguous().unflatten(1, groups)
        keys, values = (cache[: mask.bias.size(3)].permute(1, 2, 0, 3) for cache in (self.keys, self.values))
        attended = F.scaled_dot_product_attention(grouped, keys, values, mask.bias, scale=self.scale)
        torch.where(mask.sees_any, attended, mask.zero, out=self.output.unflatten(1, groups))
