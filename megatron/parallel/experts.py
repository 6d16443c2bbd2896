"""A layer's routed experts. Each expert-parallel rank holds some of them, and TP splits each as it does an MLP."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.kernels.grouped import Activation, Groups, grouped_linear
from megatron.parallel import collectives
from megatron.parallel.group import Group, even_lengths, spans, transposed
from megatron.parallel.initialization import Initializer, constant
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import ExpertLayout, Layout, Slice, SlicedModule


class Experts(SlicedModule):
    """Parameters have this rank's experts along their first dimension. `up_weight` holds the gate and then up."""

    is_known_to_engine = False  # Lockstep's engine sets it

    def __init__(
        self, config: ModelConfig, mesh: Mesh, name: str, count: int, activation: Activation, initializer: Initializer
    ) -> None:
        super().__init__()
        hidden, width, dtype = config.hidden_size, config.expert_width, config.params_dtype
        if width < mesh.tp:
            raise UsageError(f"experts of width {width} cannot be split over {mesh.tp} tensor-parallel ranks")
        self.ranks, self.tp_group, self.activation = mesh.ep_group, mesh.tp_group, activation
        self.held_by_rank = spans(even_lengths(count, mesh.ep))
        self.held = self.held_by_rank[mesh.ep_rank]
        features = spans(even_lengths(width, mesh.tp))[mesh.tp_rank]
        ups = ["gate", "up"] if config.is_gated else ["up"]

        def layout(tensors: Sequence[str], shape: tuple[int, ...], dim: int, span: range, sharded: bool) -> Layout:
            if not self.held:  # DeepSpeed needs each parameter to have some elements
                return ExpertLayout([Slice(f"{name}.0.{tensors[0]}", shape, dim, range(0))], sharded, length=1)
            slices = [Slice(f"{name}.{expert}.{each}", shape, dim, span) for expert in self.held for each in tensors]
            return ExpertLayout(slices, sharded, experts=len(self.held))

        def weight(attribute: str, layout: Layout, std: float) -> Tensor:
            return self.new_parameter(attribute, layout, initializer.normal(layout, std, dtype))

        def bias(attribute: str, layout: Layout) -> Tensor | None:
            return self.new_parameter(attribute, layout, constant(layout, 0, dtype)) if config.add_bias_linear else None

        std, down_std = config.init_method_std, config.init_method_std / (2 * config.num_layers) ** 0.5
        self.up_weight = weight(
            "up_weight", layout([f"{up}.weight" for up in ups], (width, hidden), 0, features, True), std
        )
        self.up_bias = bias("up_bias", layout([f"{up}.bias" for up in ups], (width,), 0, features, True))
        self.down_weight = weight("down_weight", layout(["down.weight"], (hidden, width), 1, features, True), down_std)
        self.down_bias = bias("down_bias", layout(["down.bias"], (hidden,), 0, range(hidden), False))

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """A DeepSpeed engine calls this on each module that has it, before it touches any weight."""
        if self.ranks.size > 1 and not self.is_known_to_engine:
            raise UsageError(
                "a DeepSpeed engine of your own would take the ranks' different experts for copies; remove "
                "--moe-expert-parallel-size, use `pretrain`, or call mesh.reduce_gradients(model) after backward"
            )

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        """Each row through its expert, wherever that lies. The result is this TP rank's term of a sum.

        `groups` covers all the layer's experts. Under expert parallelism, rows after its last group give zeros.
        """
        ranks = self.ranks
        if ranks.size == 1:
            return self._compute(rows, groups)
        counts = exchange_counts(groups, ranks)
        sent = [sum(counts[ranks.rank][held.start : held.stop]) for held in self.held_by_rank]
        arriving = [theirs[self.held.start : self.held.stop] for theirs in counts]  # by rank and then by expert
        received, left_out = [sum(lengths) for lengths in arriving], len(rows) - sum(sent)

        rows = collectives.all_to_all(rows[:-left_out] if left_out else rows, ranks, sent, received)
        if self.held:
            by_expert = list(zip(*arriving, strict=True))
            own_groups = Groups.of_lengths([sum(lengths) for lengths in by_expert], rows.device)
            rows = transposed(self._compute(transposed(rows, arriving), own_groups), by_expert)
        else:  # there are no rows, but backward must still reach the exchange and the parameters
            rows = rows + sum(self.get_parameter(name).sum().to(rows.dtype) for name in self.layouts)
        rows = collectives.all_to_all(rows, ranks, received, sent)
        return F.pad(rows, (0, 0, 0, left_out)) if left_out else rows

    def _compute(self, rows: Tensor, groups: Groups) -> Tensor:
        bias = self.down_bias
        if bias is not None and self.tp_group.size > 1:  # only one term of the sum may have it
            bias = collectives.fan_out(bias, self.tp_group) * (self.tp_group.rank == 0)
        features = grouped_linear(rows, self.up_weight, self.up_bias, groups)
        return grouped_linear(features, self.down_weight, bias, groups, self.activation)


def exchange_counts(groups: Groups, ranks: Group) -> list[list[int]]:
    """How many rows each rank has for each expert. The host waits for this, since it sets the sizes of the messages."""
    return ranks.all_gather(groups.counts()[None]).tolist()
