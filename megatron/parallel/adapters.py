"""Low-rank adapters (LoRA) of the tensor-parallel linear layers. Each adds `scale * B A x` to its layer's output.

The factor on the layer's split side is split as the layer is, and the other is whole on every rank. So only the few
channels between the two factors travel.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.lora import TARGETS
from megatron.kernels.dropout import derive_seed
from megatron.kernels.linear import linear
from megatron.parallel import collectives
from megatron.parallel.group import Group
from megatron.parallel.initialization import Initializer
from megatron.parallel.overlap import Lengths
from megatron.parallel.slices import Layout, Slice, SlicedModule, parameter_layouts

A, B = "lora_A", "lora_B"  # the last words of the factors' logical names
Dropouts = Mapping[str, Callable[[Tensor], Tensor]]  # of one layer's adapters, by site
# An adapter's site is its block and its side. TP ranks hold the same features at the first two, and not at the others.
WHOLE_SITES, SPLIT_SITES = ("attention input", "mlp input"), ("attention output", "mlp output")


def is_factor(part: Slice) -> bool:
    return part.name.endswith((f".{A}", f".{B}"))


def name_of_a(config: ModelConfig, projection: str) -> str | None:
    """The logical name of the A that serves a projection, such as `layers.0.mlp.up`. None if it has no adapter."""
    for target in config.adapter_targets:
        for part in TARGETS[target]:
            if projection.endswith(f".{part}"):
                return f"{projection.removesuffix(part)}{target}.{A}"
    return None


def initial_factor(part: Slice, seed: int) -> Tensor:
    """As in peft, B is zero and A is Kaiming-uniform with a = sqrt(5), which is uniform within 1 / sqrt(inputs)."""
    whole = torch.zeros(part.shape, dtype=torch.float32, device="cpu")
    if part.name.endswith(A):
        bound = part.shape[1] ** -0.5
        whole.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, part.name)))
    return whole.narrow(part.dim, part.span.start, len(part.span))


def freeze_base(model: nn.Module) -> None:
    """Of Lockstep's parameters only the adapters stay trainable. A user's own stay as they are."""
    for parameter, layout in parameter_layouts(model):
        parameter.requires_grad_(is_factor(layout.slices[0]))


class _Adapter(SlicedModule):
    def __init__(self, config: ModelConfig, group: Group, site: str, a: Layout, b: Layout, seed: int | None) -> None:
        super().__init__()
        self.group, self.site, self.scale = group, site, config.adapter_scale

        def values(layout: Layout) -> Tensor:
            if seed is None:
                return layout.allocate(config.params_dtype)
            return layout.assemble(lambda part: initial_factor(part, seed), config.params_dtype)

        self.lora_A = self.new_parameter(A, a, values(a))
        self.lora_B = self.new_parameter(B, b, values(b))


class ColumnAdapter(_Adapter):
    """All adapters of a fused layer as two products: by their A's end to end, and by their B's along a diagonal."""

    def __init__(
        self, config: ModelConfig, group: Group, outputs: Mapping[str, tuple[int, range]], initializer: Initializer
    ) -> None:
        rank, a_names = config.lora_rank, {name: name_of_a(config, name) for name in outputs}
        a = [Slice.whole(name, rank, config.hidden_size) for name in dict.fromkeys(a_names.values()) if name]
        b = [Slice(f"{name}.{B}", (width, rank), 0, rows) for name, (width, rows) in outputs.items() if a_names[name]]
        # A rank that only reads another's K/V head may have no rows, and DeepSpeed needs each parameter to have some.
        layouts = Layout(a, sharded=False), Layout(b, sharded=True, length=1)
        super().__init__(config, group, f"{_block(a[0])} input", *layouts, initializer.seed)
        self.is_one_adapter = len(a) == 1 and len(b) == len(outputs)
        self.parts = [(len(rows), a_names[name] is not None) for name, (_, rows) in outputs.items()]

    def forward(self, hidden: Tensor, lengths: Lengths, dropouts: Dropouts | None) -> Tensor:
        hidden = dropouts[self.site](hidden) if dropouts else hidden
        if lengths:
            narrow = linear(hidden, collectives.fan_out(self.lora_A, self.group))
            narrow = collectives.gather(narrow, self.group, lengths)
        else:
            narrow = collectives.fan_out(linear(hidden, self.lora_A), self.group)
        return linear(narrow * self.scale, self.lora_B if self.is_one_adapter else self._diagonal())

    def _diagonal(self) -> Tensor:
        """[the layer's rows, all the A's rows]. A part without an adapter is a block with no columns."""
        blocks, start = [], 0
        for rows, is_adapted in self.parts:
            if is_adapted:
                blocks.append(self.lora_B[start : start + rows])
                start += rows
            else:
                blocks.append(self.lora_B.new_empty(rows, 0))
        return torch.block_diag(*blocks)


class RowAdapter(_Adapter):
    def __init__(
        self, config: ModelConfig, group: Group, name: str, width: int, columns: range, initializer: Initializer
    ) -> None:
        a = Slice(f"{name}.{A}", (config.lora_rank, width), 1, columns)
        b = Slice.whole(f"{name}.{B}", config.hidden_size, config.lora_rank)
        layouts = Layout([a], sharded=True), Layout([b], sharded=False)
        super().__init__(config, group, f"{_block(a)} output", *layouts, initializer.seed)

    def forward(self, features: Tensor, lengths: Lengths, dropouts: Dropouts | None) -> Tensor:
        features = dropouts[self.site](features) if dropouts else features
        partial = linear(features, self.lora_A) * self.scale
        if lengths:
            narrow = collectives.reduce_scatter(partial, self.group, lengths)
            return linear(narrow, collectives.fan_out(self.lora_B, self.group))
        return linear(collectives.reduce(partial, self.group), self.lora_B)


def _block(factor: Slice) -> str:
    """Either "attention" or "mlp"."""
    return factor.name.split(".")[-3]
