"""The decoding step: the layers, for one new token in each row, as a fixed list of calls on fixed buffers."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.execution import graphs
from megatron.execution.cache import checked
from megatron.execution.context import Context, Past
from megatron.execution.decode_description import LayerDescription, Linear, StackDescription
from megatron.kernels import usage
from megatron.kernels.decoding import Bound, Prologue, StepMask, bind_attention, bind_linear, join_calls

_MIN_SPARE_TOKENS = 256
_VERSIONS = {"on_cpu": "cpp", "on_cuda": "cuda", "with_torch": "torch"}  # by the name of the call that is bound


def _reach(tokens: int) -> int:
    """The first of 256, 512, 768, 1024, 1280, 1600, ... that holds these tokens."""
    reach = 0
    while reach < tokens:
        reach += max(_MIN_SPARE_TOKENS, reach // 4)
    return reach


class DecodeStep:
    """It serves one number of rows, until its cache is full.

    A graph has fixed shapes, so attention is bound to a stretch of the cache, its reach, that is a little longer than
    the tokens. Each reach has its own calls and graph, and so a long cache does not slow a short text.
    """

    def __init__(self, stack: StackDescription, hidden: Tensor, past: int) -> None:
        """`hidden` is one token's, [1, rows, h], and `past` counts the tokens before it."""
        self._stack, self._group = stack, stack.tp_group
        self.fingerprint = stack.fingerprint()
        rows, heads, size = hidden.size(1), stack.heads, stack.head_size
        capacity = _reach(past + _MIN_SPARE_TOKENS)
        self._hidden = hidden.new_empty(rows, hidden.size(2))
        self._attended = hidden.new_empty(rows, len(heads.queries), size)
        self._cache = hidden.new_zeros(2 * len(stack.layers), capacity, rows, len(heads.key_values), size)
        self._visible = hidden.new_zeros(rows, capacity, dtype=torch.bool)
        self._length = hidden.new_zeros(1, dtype=torch.int64)
        self._rotations = [
            hidden.new_empty(2, rows, stack.rotary_channels // 2, dtype=torch.float32) for _ in range(stack.rotations)
        ]
        self._scratch: dict[tuple[object, ...], Tensor] = {}
        self.storage = self._cache.untyped_storage()  # of the keys and values
        self._own_views = self._count_views()
        self._modes = self._current_modes()
        self._written = 0  # the cache holds zeros from this token on
        self._is_all_visible = False
        self._presents: tuple[Past, ...] = ()
        self._graphs: graphs.Graphs | None = None
        self._calls_by_reach: dict[int, list[Bound]] = {}
        self._bind(_reach(past + 1))

    def has_room(self, rows: int, past: int) -> bool:
        return rows == len(self._hidden) and past < self._cache.size(1)

    def suits_thread(self) -> bool:
        return self._modes == self._current_modes()

    def _current_modes(self) -> tuple[object, ...]:
        """Inference mode is fixed in the buffers and TF32 in the graphs. Work on another stream could overtake ours."""
        is_on_gpu = self._hidden.is_cuda and torch.cuda.is_initialized()
        stream = torch.cuda.current_stream(self._hidden.device).cuda_stream if is_on_gpu else None
        return torch.is_inference_mode_enabled(), torch.backends.cuda.matmul.fp32_precision, stream

    def unload(self) -> None:
        """The next call brings another text."""
        self._presents = ()

    def is_viewed(self) -> bool:
        """Whether any tensor but the step's own shares the memory of its keys and values."""
        return self._count_views() > self._own_views

    def _count_views(self) -> int:
        # torch has no public count; tests/inference/test_reuse.py fails if this one moves.
        return torch._C._storage_Use_Count(self.storage._cdata)

    def __call__(self, hidden: Tensor, pasts: Sequence[Past], context: Context) -> tuple[Tensor, tuple[Past, ...]]:
        past = context.past_length
        if list(map(id, pasts)) != list(map(id, self._presents)):
            self._load(pasts, past)
        self._hidden.copy_(hidden[0])
        self._set_visible(context)
        for buffers, rotation in zip(self._rotations, (context.rotation, context.local_rotation), strict=False):
            assert rotation is not None
            for buffer, table in zip(buffers, rotation, strict=True):
                buffer.copy_(table[0, :, 0])
        with torch.cuda.device_of(self._hidden):
            self._run(past)
        return self._stack.final_norm(self._hidden[None]), self.presents()

    def advance(self, hidden: Tensor, rotations: Sequence[Tensor]) -> None:
        """On the CPU, adds a token that sees itself and all that the last one saw. `bind_head` reads the result.

        `hidden` is [rows, h], and each rotation is cos and sin, [2, rows or 1, rotating channels / 2].
        """
        self._hidden.copy_(hidden)
        for buffer, rotation in zip(self._rotations, rotations, strict=True):
            buffer.copy_(rotation)
        if not self._is_all_visible:
            self._visible[:, self._written] = True
        self._run(self._written)

    def bind_head(self, weight: Tensor, logits: Tensor) -> Bound:
        """The final norm and the output layer, for the latest token."""
        return bind_linear(self._hidden, weight, None, logits, self._stack.final_norm)

    def presents(self) -> tuple[Past, ...]:
        """Each layer's keys and values up to the latest token, as views."""
        tensors = self._cache[:, : self._written].unbind()
        self._presents = tuple(zip(tensors[::2], tensors[1::2], strict=True))
        return self._presents

    def _load(self, pasts: Sequence[Past], length: int) -> None:
        """After the prompt, and whenever the owner has reordered or cropped its cache."""
        tensors = (tensor for past in pasts for tensor in checked(past, self._cache.shape[2:]))
        for buffer, tensor in zip(self._cache[:, :length], tensors, strict=True):
            buffer.copy_(tensor)
        if length + 1 < self._written:
            # torch's attention reads the hidden places too, and a NaN of an earlier text would come through its mask.
            self._cache[:, length : self._written].zero_()
        usage.record("decode attention", self._attention_version)

    def _set_visible(self, context: Context) -> None:
        queries, keys = context.mask.query_segments, context.mask.key_segments
        if queries is None or keys is None:
            if not self._is_all_visible:
                self._visible.fill_(True)
            self._is_all_visible = True
        else:
            self._is_all_visible = False
            torch.logical_and(keys == queries, queries, out=self._visible[:, : context.past_length + 1])

    def _run(self, past: int) -> None:
        self._bind(_reach(past + 1))
        self._length.fill_(past)
        self._written = past + 1
        if not graphs.can_record(self._hidden.device, self._group):
            self._run_calls()
            return
        if self._graphs is None:
            self._graphs = graphs.Graphs(has_collectives=self._group.size > 1)
        self._graphs.run(self._reach, self._run_calls)

    def _run_calls(self) -> None:
        for call in self._calls:
            call()

    def _bind(self, reach: int) -> None:
        self._reach = reach
        if reach not in self._calls_by_reach:
            before = self._count_views()
            masks: dict[int, StepMask] = {}
            calls: list[Bound] = []
            for index, layer in enumerate(self._stack.layers):
                calls.extend(self._layer(index, layer, masks))
            self._calls_by_reach[reach] = join_calls(calls)
            self._own_views += self._count_views() - before
        self._calls = self._calls_by_reach[reach]

    def _buffer(self, name: str, *shape: int) -> Tensor:
        """[rows, ...], which all layers and reaches use in turn."""
        if (name, shape) not in self._scratch:
            self._scratch[name, shape] = self._hidden.new_empty(len(self._hidden), *shape)
        return self._scratch[name, shape]

    def _layer(self, index: int, layer: LayerDescription, masks: dict[int, StepMask]) -> Iterator[Bound]:
        yield from self._attend(index, layer, masks)
        features = self._buffer("features", len(layer.mlp_up.weight))
        mlp_up = bind_linear(self._hidden, *layer.mlp_up, features, layer.mlp_norm)
        if layer.is_parallel:
            yield mlp_up
        yield from self._add(self._attended.flatten(1), layer.attention_output, Prologue(), layer.attention_output_norm)
        if not layer.is_parallel:
            yield mlp_up
        yield from self._add(features, layer.mlp_down, layer.activation, layer.mlp_output_norm)

    def _attend(self, index: int, layer: LayerDescription, masks: dict[int, StepMask]) -> Iterator[Bound]:
        stack = self._stack
        fused = self._buffer("fused", len(layer.query_key_value.weight))
        yield bind_linear(self._hidden, *layer.query_key_value, fused, layer.attention_norm)
        if layer.shares_heads:
            query = self._buffer("query", *self._attended.shape[1:])
            key, value = (self._buffer(name, *self._cache.shape[3:]) for name in ("key", "value"))
            yield partial(_exchange_heads, layer, fused, (query, key, value))
        else:
            query, key, value = (heads[0] for heads in layer.split_heads(fused[None]))
        for heads, norm in ((query, layer.query_norm), (key, layer.key_norm)):
            if norm is not None:
                yield _bind_heads_norm(heads, norm)
        rotation = None if layer.rotation is None else self._rotations[layer.rotation]
        keys, values = self._cache[2 * index, : self._reach], self._cache[2 * index + 1, : self._reach]
        attend = bind_attention(
            query,
            key,
            value,
            keys,
            values,
            self._length,
            self._attended,
            rotation=None if rotation is None else (rotation[0], rotation[1]),
            visible=self._visible[:, : self._reach],
            window=layer.window,
            scale=layer.scale,
            backend=stack.attention_backend,
            fused_kernels=stack.fused_kernels,
            masks=masks,
        )
        self._attention_version = _VERSIONS[attend.__name__]
        yield attend

    def _add(self, features: Tensor, linear: Linear, prologue: Prologue, norm: Prologue | None) -> Iterator[Bound]:
        """A branch's last projection, added to the hidden state.

        Unless a norm comes in between, the first rank's part of the sum holds the hidden state too.
        """
        is_first = self._group.rank == 0
        bias = linear.bias if is_first else None
        output = self._hidden if norm is None else self._buffer("update", self._hidden.size(1))
        yield bind_linear(features, linear.weight, bias, output, prologue, accumulates=is_first and norm is None)
        if self._group.size > 1:
            yield partial(dist.all_reduce, output, group=self._group.handle)
        if norm is not None:
            yield partial(_add_normalized, self._hidden, output, norm)


def _add_normalized(hidden: Tensor, update: Tensor, norm: Prologue) -> None:
    hidden.add_(norm(update))


def _bind_heads_norm(heads: Tensor, norm: Prologue) -> Bound:
    """It works in place on [rows, heads, d]."""
    assert norm.weight is not None
    vectors = heads.view(len(heads), -1, len(norm.weight))

    def normalize() -> None:
        vectors.copy_(norm(vectors))

    return normalize


def _exchange_heads(layer: LayerDescription, fused: Tensor, buffers: Sequence[Tensor]) -> None:
    for buffer, heads in zip(buffers, layer.split_heads(fused[None]), strict=True):
        buffer.copy_(heads[0])
