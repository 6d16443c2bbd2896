"""The key/value cache: a value to its holder, and an append in place underneath."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.context import Context, Past

_MIN_SPARE_TOKENS = 64


@dataclass
class _Buffer:
    key: Tensor
    value: Tensor
    used: int  # only the cache of exactly this length may append: a shorter one has been continued already


class LayerCache(tuple[Tensor, Tensor]):
    """`(key, value)`. Rows are only ever written beyond the end of every cache that has been handed out."""

    config: ModelConfig
    buffer: _Buffer | None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy holds the keys and values, and none of the spare room behind them.
        return tuple, ([tensor.detach().clone() for tensor in self],)


def append(past: Past | None, key: Tensor, value: Tensor, context: Context, layer_number: int) -> tuple[Tensor, Tensor]:
    """The keys and values of all tokens so far, in whichever kind of cache the caller uses."""
    if context.inference_params is not None:
        return store(context.inference_params, layer_number, key, value)
    return extend(past, key, value, context.config)


def extend(past: Past | None, key: Tensor, value: Tensor, config: ModelConfig) -> LayerCache:
    """The past followed by the new keys and values. The past stays as it is."""
    old_key, old_value = (key[:0], value[:0]) if past is None else checked(past, key.shape[1:])
    start, stop = len(old_key), len(old_key) + len(key)
    if torch.is_grad_enabled():
        buffer = None
        cache = LayerCache((torch.cat([old_key.to(key), key]), torch.cat([old_value.to(value), value])))
    else:
        buffer = getattr(past, "buffer", None)
        if buffer is None or not _can_append(buffer, start, key):
            shape = (stop + max(_MIN_SPARE_TOKENS, stop // 4), *key.shape[1:])
            buffer = _Buffer(key.new_empty(shape), value.new_empty(shape), start)
            buffer.key[:start], buffer.value[:start] = old_key, old_value
        # Through `.data`, so that autograd does not take the earlier caches for changed.
        buffer.key.data[start:stop], buffer.value.data[start:stop] = key, value
        buffer.used = stop
        cache = LayerCache((buffer.key[:stop], buffer.value[:stop]))
    cache.config, cache.buffer = config, buffer
    return cache


def past_length(past: Past | None) -> int:
    if past is None:
        return 0
    if len(past) != 2 or not all(isinstance(tensor, Tensor) and tensor.dim() == 4 for tensor in past):
        raise UsageError("a layer's layer_past must be (key, value), each [tokens, b, K/V heads, head size]")
    return len(past[0])


def store(inference_params: Any, layer_number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Write into Megatron's `InferenceParams`, whose owner advances the offsets, and return all that it holds."""
    start, first = inference_params.sequence_len_offset, inference_params.batch_size_offset
    stop, last = start + len(key), first + key.size(1)
    # megatron-core spells this one out.
    name = "max_sequence_len" if hasattr(inference_params, "max_sequence_len") else "max_sequence_length"
    tokens, batch = getattr(inference_params, name), inference_params.max_batch_size
    if stop > tokens or last > batch:
        raise UsageError(f"inference_params holds {tokens} tokens of {batch} samples, not {stop} tokens of {last}")
    memory = inference_params.key_value_memory_dict
    if layer_number not in memory and not start:
        memory[layer_number] = tuple(key.new_zeros(tokens, batch, *key.shape[2:]) for _ in range(2))
    keys, values = _memory(inference_params, layer_number)
    keys[start:stop, first:last], values[start:stop, first:last] = key, value
    return keys[:stop, first:last], values[:stop, first:last]


def earlier(past: Past | None, inference_params: Any, layer_number: int, shape: tuple[int, int, int]) -> Past:
    """The keys and values before the new tokens, from either kind of cache, or `()`. `shape` is one token's."""
    if inference_params is None:
        return () if past is None else checked(past, shape)
    stop, first = inference_params.sequence_len_offset, inference_params.batch_size_offset
    if not stop:
        return ()
    return checked(
        [tensor[:stop, first : first + shape[0]] for tensor in _memory(inference_params, layer_number)], shape
    )


def _memory(inference_params: Any, layer_number: int) -> Past:
    if layer_number not in inference_params.key_value_memory_dict:
        offset = inference_params.sequence_len_offset
        raise UsageError(f"inference_params is empty, but its sequence_len_offset is {offset}; start it at 0")
    return inference_params.key_value_memory_dict[layer_number]


def _can_append(buffer: _Buffer, start: int, key: Tensor) -> bool:
    return (
        buffer.used == start
        and start + len(key) <= len(buffer.key)
        and (buffer.key.dtype, buffer.key.device) == (key.dtype, key.device)
        and (torch.is_inference_mode_enabled() or not buffer.key.is_inference())
    )


def checked(past: Past, shape: Sequence[int]) -> Past:
    wanted = (past_length(past), *shape)
    if any(tensor.shape != wanted for tensor in past):
        found = " and ".join(str(list(tensor.shape)) for tensor in past)
        raise UsageError(f"layer_past holds {found}, not {list(wanted)}: [tokens, b, this rank's K/V heads, head size]")
    return past
