"""All that the decoding step is told of a stack of layers. `megatron.model.decoding` fills it in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from megatron.kernels.decoding import Prologue
from megatron.parallel.group import Group
from megatron.parallel.heads import Heads


class Linear(NamedTuple):
    """This rank's part of a projection."""

    weight: Tensor
    bias: Tensor | None


class LayerDescription(NamedTuple):
    """The fields are in the order of the computation. Each branch is added to the hidden state."""

    attention_norm: Prologue
    query_key_value: Linear
    split_heads: Callable[[Tensor], Sequence[Tensor]]  # from that product to q, k and v, each [1, b, heads, d]
    shares_heads: bool  # if so, `split_heads` gets the keys and values from another rank, and else it gives views
    query_norm: Prologue | None  # over one head or over all, as the size of its weight says
    key_norm: Prologue | None
    rotation: int | None  # which of the stack's rotations turns the queries and keys, if any does
    window: int | None
    scale: float
    attention_output: Linear
    attention_output_norm: Prologue | None

    is_parallel: bool  # whether the MLP reads the hidden state before attention's branch is added
    mlp_norm: Prologue
    mlp_up: Linear
    activation: Prologue
    mlp_down: Linear
    mlp_output_norm: Prologue | None


class StackDescription(NamedTuple):
    layers: tuple[LayerDescription, ...]
    final_norm: Prologue
    heads: Heads  # this rank's
    head_size: int
    rotary_channels: int
    rotations: int  # how many there are: the context's `rotation` comes first, and then its `local_rotation`
    tp_group: Group
    attention_backend: str
    fused_kernels: bool

    def weights(self) -> list[Tensor]:
        parts: list[Linear | Prologue] = [self.final_norm]
        for layer in self.layers:
            parts += [part for part in layer if isinstance(part, Linear | Prologue)]
        return [tensor for part in parts for tensor in (part.weight, part.bias) if tensor is not None]

    def fingerprint(self) -> object:
        """Equal for two descriptions if one step serves both. The weights' values do not count, only their places."""
        return _fingerprint(self)


def _fingerprint(value: object) -> object:
    if isinstance(value, tuple):
        return [_fingerprint(part) for part in value]
    if not isinstance(value, Tensor):
        return value
    has_memory = value.untyped_storage().device.type != "meta"
    address = value.data_ptr() if has_memory else None
    return id(value), value.device, address, value.dtype, value.shape, value.stride()
