"""LayerNorm and RMSNorm."""

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.execution.chunks import Chunks, as_chunks, joined_if_watched
from megatron.execution.context import Context
from megatron.execution.hooks import is_watched
from megatron.execution.tokenwise import map_chunks
from megatron.kernels import elementwise
from megatron.kernels.backends.base import accumulation_dtype
from megatron.parallel.collectives import fan_out, reduce
from megatron.parallel.heads import Heads
from megatron.parallel.initialization import constant
from megatron.parallel.layers import Lengths, replicated
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule


class Norm(SlicedModule):
    def __init__(self, config: ModelConfig, mesh: Mesh, name: str, size: int | None = None) -> None:
        super().__init__()
        self.group, self.epsilon = mesh.tp_group, config.layernorm_epsilon
        self.fused_kernels, self.is_zero_centred = config.fused_kernels, config.apply_layernorm_1p

        def parameter(kind: str, value: float) -> Tensor:
            layout = Layout([Slice.whole(f"{name}.{kind}", size or config.hidden_size)], sharded=False)
            return self.new_parameter(kind, layout, constant(layout, value, config.params_dtype))

        self.weight = parameter("weight", 0 if self.is_zero_centred else 1)
        self.bias = parameter("bias", 0) if config.normalization == "layernorm" else None

    def forward(
        self,
        hidden: Tensor | Chunks,
        lengths: Lengths = None,
        *,
        update: Tensor | None = None,
        with_stream: bool = False,
        context: Context | None = None,
    ) -> Tensor | Chunks | tuple[Tensor, Tensor]:
        """The norm of `hidden`. With `context`, it runs in FPDT's chunks.

        `update` and `with_stream` are for `add_and_normalize`, and give its pair instead.
        """
        if context is not None:
            return self._in_chunks(as_chunks(hidden, context), context)
        assert isinstance(hidden, Tensor)
        weight, bias = self._weight_and_bias(lengths)
        if with_stream or update is not None:
            return elementwise.add_and_normalize(hidden, update, weight, bias, self.epsilon)
        return elementwise.normalize(hidden, weight, bias, self.epsilon, self.fused_kernels)

    def _in_chunks(self, hidden: Chunks, context: Context) -> Tensor | Chunks:
        def run(index: int, chunk: Tensor) -> Tensor:
            weight, bias = self._weight_and_bias(context.chunk_tp_lengths(index))
            return elementwise.normalize(chunk, weight, bias, self.epsilon, self.fused_kernels)

        return joined_if_watched(self, map_chunks(run, self, hidden, context))

    def _weight_and_bias(self, lengths: Lengths) -> tuple[Tensor, Tensor | None]:
        weight = self._gain(replicated(self.weight, self.group, lengths))
        return weight, None if self.bias is None else replicated(self.bias, self.group, lengths)

    def _gain(self, weight: Tensor) -> Tensor:
        return elementwise.zero_centred_gain(weight, self.bias) if self.is_zero_centred else weight


class HeadNorm(Norm):
    """One norm for all heads. Each TP rank has other heads, so the ranks sum its gradients."""

    def forward(self, heads: Tensor) -> Tensor:  # type: ignore[override]
        bias = None if self.bias is None else fan_out(self.bias, self.group)
        gain = self._gain(fan_out(self.weight, self.group))
        return elementwise.normalize(heads, gain, bias, self.epsilon, self.fused_kernels)


class AllHeadsNorm(Norm):
    """A norm over all of a token's heads, of which this TP rank has those in `held`.

    Ranks may share a K/V head, so each adds only the heads in `owned` to the statistics. Those come first in `held`.
    """

    def __init__(self, config: ModelConfig, mesh: Mesh, name: str, count: int, held: range, owned: range) -> None:
        size = config.kv_channels
        super().__init__(config, mesh, name, count * size)
        self.width, self.owned_width = count * size, len(owned) * size
        self.first_channel, self.held_width = held.start * size, len(held) * size

    def forward(self, heads: Tensor) -> Tensor:  # type: ignore[override]
        """[s, b, this rank's heads, d]."""
        if self.group.size == 1:
            gain = self._gain(self.weight)
            normed = elementwise.normalize(heads.flatten(2), gain, self.bias, self.epsilon, self.fused_kernels)
            return normed.reshape(heads.shape)
        values = heads.flatten(2).to(accumulation_dtype(heads))
        if self.bias is not None:
            values = values - self._mean_over_ranks(values)
        normed = values * torch.rsqrt(self._mean_over_ranks(values.square()) + self.epsilon)
        normed = normed * self._gain(self._held_part(self.weight))
        if self.bias is not None:
            normed = normed + self._held_part(self.bias)
        return normed.to(heads.dtype).reshape(heads.shape)

    def _mean_over_ranks(self, values: Tensor) -> Tensor:
        own_sum = values[..., : self.owned_width].sum(-1, keepdim=True)
        return fan_out(reduce(own_sum, self.group), self.group) / self.width

    def _held_part(self, parameter: Tensor) -> Tensor:
        return fan_out(parameter, self.group).narrow(0, self.first_channel, self.held_width)


def query_and_key_norms(config: ModelConfig, mesh: Mesh, name: str, heads: Heads) -> tuple[Norm | None, Norm | None]:
    query, key = f"{name}.query_norm", f"{name}.key_norm"
    if config.qk_layernorm_all_heads:
        return (
            AllHeadsNorm(config, mesh, query, config.num_attention_heads, heads.queries, heads.queries),
            AllHeadsNorm(config, mesh, key, config.num_key_value_heads, heads.key_values, heads.owned_key_values),
        )
    if config.qk_layernorm:
        return HeadNorm(config, mesh, query, config.kv_channels), HeadNorm(config, mesh, key, config.kv_channels)
    return None, None


def add_and_normalize(
    norm: nn.Module | None, hidden: Tensor, update: Tensor | None, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """The residual stream, which is `hidden` plus the update if there is one, and `norm` of it, if any.

    One kernel does both, within the module's call, since that is when ZeRO-3 has the weights gathered. A norm that a
    user has hooked, wrapped or replaced is given the sum, and returns one tensor.
    """
    if elementwise.has_fused_norm(hidden) and type(norm) is Norm and norm.fused_kernels and not is_watched(norm):
        return norm(hidden, lengths, update=update, with_stream=True)
    stream = hidden if update is None else hidden + update
    return stream, stream if norm is None else norm(stream, lengths)
