"""Our cache seen as transformers and DeepSpeed lay theirs out, [b, heads, tokens, d], without a copy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from megatron.errors import UsageError
from megatron.execution.context import Past


class HeadsFirst(tuple[Tensor, Tensor]):
    """`(key, value)` as views of `own`, which can be continued in place."""

    own: Past

    @classmethod
    def of(cls, own: Past, last: int | None = None) -> "HeadsFirst":
        start = 0 if last is None else max(0, len(own[0]) - last)
        pair = cls(tensor[start:].permute(1, 2, 0, 3) for tensor in own)
        pair.own = own
        return pair

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([tensor.detach().clone() for tensor in self],)


def tokens_first(pair: Sequence[Tensor]) -> Past:
    if isinstance(pair, HeadsFirst):
        return pair.own
    if len(pair) != 2 or not all(isinstance(tensor, Tensor) and tensor.dim() == 4 for tensor in pair):
        raise UsageError("a layer's past must be (key, value), each [b, heads, tokens, head size]")
    return [tensor.permute(2, 0, 1, 3) for tensor in pair]


def without_static_cache(model: PreTrainedModel, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a `generate`. A static cache asks for fixed buffers and a graph, which the decoding step has."""
    given = args[1] if len(args) > 1 else options.get("generation_config")
    configured = getattr(given, "cache_implementation", None) or model.generation_config.cache_implementation
    if options.get("cache_implementation", configured) == "static":
        return {**options, "cache_implementation": "dynamic"}
    return dict(options)


def read(cache: Cache, layers: int) -> list[Past] | None:
    """One past for each layer, or None if the cache is empty."""
    if not isinstance(cache, Cache):
        raise UsageError(f"past_key_values must be one of transformers' caches, not a {type(cache).__name__}")
    if cache.offloading or not {type(layer) for layer in cache.layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
        kind = "an offloaded cache" if cache.offloading else type(cache).__name__
        raise UsageError(f"{kind} is not supported; use the default DynamicCache, which grows in place here")
    if not cache.get_seq_length():
        return None
    if len(cache.layers) != layers:
        raise UsageError(f"past_key_values has {len(cache.layers)} layers, but the model has {layers}")
    return [_read_layer(layer) for layer in cache.layers]


def _read_layer(layer: DynamicLayer) -> Past:
    written = getattr(layer, "written", None)
    # Cropping and reordering replace the tensors.
    if isinstance(written, HeadsFirst) and written[0] is layer.keys and written[1] is layer.values:
        return written.own
    pair = [layer.keys, layer.values]
    dropped = layer.get_seq_length() - layer.keys.size(2)
    if dropped:
        # What a sliding layer has dropped lies outside every window from now on, so zeros can stand for it.
        pair = [F.pad(tensor, (0, 0, dropped, 0)) for tensor in pair]
    return tokens_first(pair)


def write(cache: Cache, presents: Sequence[Past]) -> None:
    for index, present in enumerate(presents):
        if index >= len(cache.layers) or not cache.layers[index].is_initialized:
            cache.update(*HeadsFirst.of(present, last=0), index)
        layer = cache.layers[index]
        drops_old_tokens = layer.is_sliding and not getattr(layer, "record_past", False)
        layer.written = HeadsFirst.of(present, last=layer.sliding_window - 1 if drops_old_tokens else None)
        layer.keys, layer.values = layer.written
        if layer.is_sliding:
            layer.cumulative_length = len(present[0])


def copy_out(cache: object, storage: UntypedStorage) -> None:
    """If this is one of transformers' caches, it stops using `storage` and keeps its values."""
    if not isinstance(cache, Cache):
        return
    for layer in cache.layers:
        written = getattr(layer, "written", None)
        if isinstance(written, HeadsFirst) and written[0].untyped_storage() is storage:
            layer.written = None
        if layer.is_initialized and layer.keys.untyped_storage() is storage:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
