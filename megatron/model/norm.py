"""LayerNorm and RMSNorm."""

from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.execution.chunks import Chunks, as_chunks, joined_if_watched
from megatron.execution.context import Context
from megatron.execution.hooks import is_watched
from megatron.execution.tokenwise import map_chunks
from megatron.kernels import elementwise
from megatron.parallel.collectives import fan_out
from megatron.parallel.initialization import constant
from megatron.parallel.layers import Lengths, replicated
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule


class Norm(SlicedModule):
    def __init__(self, config: ModelConfig, mesh: Mesh, name: str, size: int | None = None) -> None:
        super().__init__()
        self.group, self.epsilon = mesh.tp_group, config.layernorm_epsilon
        self.fused_kernels = config.fused_kernels

        def parameter(kind: str, value: float) -> Tensor:
            layout = Layout([Slice.whole(f"{name}.{kind}", size or config.hidden_size)], sharded=False)
            return self.new_parameter(kind, layout, constant(layout, value, config.params_dtype))

        self.weight = parameter("weight", 1)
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
        weight = replicated(self.weight, self.group, lengths)
        return weight, None if self.bias is None else replicated(self.bias, self.group, lengths)


class HeadNorm(Norm):
    """One norm for all heads. Each TP rank has other heads, so the ranks sum its gradients."""

    def forward(self, heads: Tensor) -> Tensor:  # type: ignore[override]
        bias = None if self.bias is None else fan_out(self.bias, self.group)
        return elementwise.normalize(heads, fan_out(self.weight, self.group), bias, self.epsilon, self.fused_kernels)


def add_and_normalize(
    norm: nn.Module, hidden: Tensor, update: Tensor | None, lengths: Lengths
) -> tuple[Tensor, Tensor]:
    """The residual stream, which is `hidden` plus the update if there is one, and `norm` of it.

    One kernel does both, within the module's call, since that is when ZeRO-3 has the weights gathered. A norm that a
    user has hooked, wrapped or replaced is given the sum, and returns one tensor.
    """
    if elementwise.has_fused_norm(hidden) and type(norm) is Norm and norm.fused_kernels and not is_watched(norm):
        return norm(hidden, lengths, update=update, with_stream=True)
    stream = hidden if update is None else hidden + update
    return stream, norm(stream, lengths)
