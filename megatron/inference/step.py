"""The decoding step: the layers, for one new token in each row, as a fixed list of calls on fixed buffers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron.kernels.decoding import Bound, Prologue, bind_attention, bind_linear
from megatron.model import ParallelTransformer
from megatron.model.cache import Past, checked
from megatron.model.context import Context
from megatron.parallel.group import Group

_MIN_SPARE_TOKENS = 256
# For each stack and cache in the running `generate`: the cache, so that its id stays its own, and its step.
_steps: ContextVar[dict[tuple[int, int], tuple[object, "Step"]] | None] = ContextVar("steps", default=None)


@contextmanager
def generating() -> Iterator[None]:
    """Steps last this long. Meanwhile the weights stay where they are, and a cache has one owner."""
    token = _steps.set({})
    try:
        yield
    finally:
        _steps.reset(token)


def run_stack(
    stack: ParallelTransformer, hidden: Tensor, pasts: Sequence[Past] | None, context: Context, owner: object
) -> tuple[Tensor, tuple[Past, ...]]:
    """What the stack returns. `owner` holds the pasts, and gives up the earlier ones for those that come back."""
    steps, key, mask = _steps.get(), (id(stack), id(owner)), context.mask
    is_decoding = len(hidden) == 1 and mask.causal and mask.explicit is None
    if steps is None or not pasts or not is_decoding or not (key in steps or _is_plain(stack, hidden)):
        return stack(hidden, layer_past=pasts, context=context)
    _, step = steps.pop(key, (None, None))
    if step is None or not step.has_room(hidden.size(1), context.past_length):
        step = Step(stack, hidden, context)
    steps[key] = owner, step
    return step(hidden, pasts, context)


def _is_plain(stack: nn.Module, hidden: Tensor) -> bool:
    """A step reads the weights and calls no module, so it would miss a hook, an adapter, autocast or dropout."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled(hidden.device.type):
        return False
    return all(parameter.dtype == hidden.dtype for parameter in stack.parameters()) and all(
        (type(module).__module__.startswith("megatron.") or type(module) is nn.ModuleList)
        and not (module.training or module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in stack.modules()
    )


class Step:
    """It serves one number of rows, until its cache is full. On a GPU it is one graph from the second token on."""

    def __init__(self, stack: Any, hidden: Tensor, context: Context) -> None:
        config, rows, past = stack.config, hidden.size(1), context.past_length
        self._stack, self._group = stack, stack.mesh.tp_group
        heads, size = stack.layers[0].self_attention.query_key_value.heads, config.kv_channels
        capacity = past + max(_MIN_SPARE_TOKENS, past // 4)
        self._hidden = hidden.new_empty(rows, config.hidden_size)
        self._attended = hidden.new_empty(rows, len(heads.queries), size)
        self._cache = hidden.new_zeros(2 * len(stack.layers), capacity, rows, len(heads.key_values), size)
        self._visible = hidden.new_zeros(rows, capacity, dtype=torch.bool)
        self._length = hidden.new_zeros(1, dtype=torch.int64)
        self._rotation = hidden.new_empty(2, rows, config.rotary_channels // 2, dtype=torch.float32)
        self._calls = [call for index, layer in enumerate(stack.layers) for call in self._layer(index, layer)]
        self._presents: tuple[Past, ...] = ()
        self._graph: torch.cuda.CUDAGraph | None = None

    def has_room(self, rows: int, past: int) -> bool:
        return rows == len(self._hidden) and past < self._cache.size(1)

    def __call__(self, hidden: Tensor, pasts: Sequence[Past], context: Context) -> tuple[Tensor, tuple[Past, ...]]:
        past, mask = context.past_length, context.mask
        if list(map(id, pasts)) != list(map(id, self._presents)):
            self._load(pasts, past)
        self._hidden.copy_(hidden[0])
        self._length.fill_(past)
        if mask.query_segments is None or mask.key_segments is None:
            self._visible.fill_(True)
        else:
            self._visible[:, : past + 1] = (mask.key_segments == mask.query_segments) & (mask.query_segments != 0)
        for buffer, table in zip(self._rotation, context.rotation or (), strict=False):
            buffer.copy_(table[0, :, 0])
        with torch.cuda.device_of(self._hidden):
            self._run()
        tensors = self._cache[:, : past + 1].unbind()
        self._presents = tuple(zip(tensors[::2], tensors[1::2], strict=True))
        return self._stack.final_layernorm(self._hidden[None]), self._presents

    def _load(self, pasts: Sequence[Past], length: int) -> None:
        """After the prompt, and whenever the owner has reordered or cropped its cache."""
        tensors = (tensor for past in pasts for tensor in checked(past, self._cache.shape[2:]))
        for buffer, tensor in zip(self._cache[:, :length], tensors, strict=True):
            buffer.copy_(tensor)

    def _run(self) -> None:
        # The first token runs plainly, which lets the libraries set themselves up outside the recording.
        if self._graph is None and self._presents and _can_record(self._hidden, self._group):
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._run_calls()
        if self._graph is None:
            self._run_calls()
        else:
            self._graph.replay()

    def _run_calls(self) -> None:
        for call in self._calls:
            call()

    def _layer(self, index: int, layer: Any) -> Iterator[Bound]:
        config, attention, mlp = layer.config, layer.self_attention, layer.mlp
        projection = attention.query_key_value
        fused = self._hidden.new_empty(len(self._hidden), len(projection.weight))
        yield bind_linear(self._hidden, projection.weight, projection.bias, fused, _norm(layer.input_layernorm))
        if projection.is_shared:
            heads = [self._attended.new_empty(self._attended.shape), *self._cache.new_empty(2, *self._cache.shape[2:])]
            yield lambda: [own.copy_(sent[0]) for own, sent in zip(heads, projection.split(fused[None]), strict=True)]
        else:
            heads = [each[0] for each in projection.split(fused[None])]
        yield bind_attention(
            *(heads[0], heads[1], heads[2], self._cache[2 * index], self._cache[2 * index + 1]),
            *(self._length, self._attended),
            rotation=(self._rotation[0], self._rotation[1]) if config.rotary_channels else None,
            visible=self._visible,
            window=attention.window,
            scale=config.score_scale,
            backend=config.attention_backend,
        )
        yield from self._add(self._attended.flatten(1), attention.dense, Prologue())
        widen = mlp.dense_h_to_4h
        features = self._hidden.new_empty(len(self._hidden), len(widen.weight))
        yield bind_linear(self._hidden, widen.weight, widen.bias, features, _norm(layer.post_attention_layernorm))
        yield from self._add(features, mlp.dense_4h_to_h, Prologue(config.activation))

    def _add(self, features: Tensor, linear: Any, prologue: Prologue) -> Iterator[Bound]:
        """A branch's last projection, added to the hidden state. The first rank's part of the sum holds the rest."""
        is_first = self._group.rank == 0
        bias = linear.bias if is_first else None
        yield bind_linear(features, linear.weight, bias, self._hidden, prologue, accumulates=is_first)
        if self._group.size > 1:
            yield partial(dist.all_reduce, self._hidden, group=self._group.handle)


def _norm(norm: Any) -> Prologue:
    return Prologue("rmsnorm" if norm.bias is None else "layernorm", norm.weight, norm.bias, norm.epsilon)


def _can_record(hidden: Tensor, group: Group) -> bool:
    """gloo works on the host, which a graph does not record."""
    return hidden.is_cuda and (group.size == 1 or group.uses_nccl)
