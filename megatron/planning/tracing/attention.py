"""Counts attention's arithmetic from its mask, and traces each kind of call only once.

FPDT and context parallelism make a call for each pair of chunks, so a long sequence has many that are alike.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from megatron.kernels import Dropout, Mask
from megatron.parallel.sequence import ring
from megatron.planning.tracing.clock import Clock
from megatron.planning.tracing.fake_machine import replace_attributes
from megatron.planning.tracing.memory import DEVICE, Memory
from megatron.planning.tracing.shapes import signature

# For each pair of a query and a key that it sees, and each channel. Backward computes the scores again.
_FORWARD_FLOPS, _BACKWARD_FLOPS = 4, 10


class _Call(NamedTuple):
    results: list[tuple[Any, ...]]  # the shape, strides and dtype of each
    peak_bytes: int  # with the results
    cost: np.ndarray


def trace_each_call_once(memory: Memory, clock: Clock) -> None:
    """Each sample must be one document, since masks are told apart without their segments."""
    calls: dict[Hashable, _Call] = {}

    def once(key: Hashable, like: Tensor, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        if call := calls.get(key):
            clock.add(call.cost)
            before = memory.live[DEVICE]
            made = [like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in call.results]
            memory.touch(DEVICE, max(0, before + call.peak_bytes - memory.live[DEVICE]))
            return made
        earlier_peak, before, start = memory.take_peak(), memory.live[DEVICE], clock.read()
        results = compute()
        shapes = [(result.shape, result.stride(), result.dtype) for result in results]
        calls[key] = _Call(shapes, memory.peak[DEVICE] - before, clock.read() - start)
        memory.peak = list(map(max, memory.peak, earlier_peak))
        return results

    def primitive(function: Callable[..., Any], query_at: int, flops: int) -> Callable[..., Any]:
        def traced(*arguments: Any, **options: Any) -> Sequence[Tensor]:
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            mask = options.pop("mask", arguments[-1])
            query, keys = tensors[query_at], len(tensors[query_at + 1])
            options["dropout"] = options.get("dropout") and _dropout(options["dropout"].probability)

            def compute() -> Sequence[Tensor]:
                products = clock.flops
                results = function(*tensors, mask, **options)
                if clock.flops == products:  # so a fused kernel ran
                    clock.attend(flops * visible_pairs(mask, len(query), keys) * query.shape[1:].numel())
                return results

            key = function, signature(tensors, []), _kind(mask, keys), options["dropout"]
            return once(key, query, compute)

        return traced

    def in_ring(method: Callable[..., Any]) -> Callable[..., Any]:
        def traced(kernel: ring.RingAttention, *tensors: Tensor) -> Sequence[Tensor]:
            key = method, signature(tensors, []), _kind(kernel.mask, kernel.keys), kernel.queries, kernel.keys
            return once(key, tensors[0], lambda: method(kernel, *tensors))

        return traced

    module = import_module("megatron.kernels.attention")
    forward = primitive(module.attention_forward, 0, _FORWARD_FLOPS)
    backward = primitive(module.attention_backward, 1, _BACKWARD_FLOPS)
    for user in (module, ring):
        replace_attributes(user, attention_forward=forward, attention_backward=backward)
    kernel = ring.RingAttention
    replace_attributes(kernel, forward=in_ring(kernel.forward), backward=in_ring(kernel.backward))


def visible_pairs(mask: Mask, queries: int, keys: int) -> int:
    places = np.arange(queries) + mask.query_offset
    stops = np.minimum(places + 1, keys) if mask.causal else np.full(queries, keys)
    starts = np.maximum(places - mask.window + 1, 0) if mask.window else 0
    return int(np.maximum(stops - starts, 0).sum())


def _kind(mask: Mask, keys: int) -> Hashable:
    """Without a window, all keys that lie before the first query are alike."""
    return mask.causal, mask.window, mask.query_offset if mask.window else min(mask.query_offset, keys)


@cache
def _dropout(probability: float) -> Dropout:
    """One for all calls, since a backward pass reads what its forward pass has left in the object."""
    return Dropout(probability, seed=0)
