"""The fused projection to queries, keys and values, split by heads over TP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.parallel import collectives
from megatron.parallel.adapters import Dropouts
from megatron.parallel.heads import tensor_parallel_heads
from megatron.parallel.initialization import Initializer
from megatron.parallel.layers import ColumnParallelLinear, Lengths
from megatron.parallel.mesh import Mesh


class QueryKeyValueLinear(ColumnParallelLinear):
    """Where ranks share a K/V head, the first holds its weights and sends the others its keys and values.

    No weight then has a copy that could drift, or count twice in a norm.
    """

    def __init__(self, config: ModelConfig, mesh: Mesh, name: str, initializer: Initializer | None = None) -> None:
        ranks = tensor_parallel_heads(config, mesh.tp, mesh.sp)
        heads, size = ranks[mesh.tp_rank], config.kv_channels

        def rows(total: int, own: range) -> tuple[int, range]:
            return total * size, range(own.start * size, own.stop * size)

        queries = rows(config.num_attention_heads, heads.queries)
        key_values = rows(config.num_key_value_heads, heads.owned_key_values)
        super().__init__(
            config,
            mesh,
            {f"{name}.query": queries, f"{name}.key": key_values, f"{name}.value": key_values},
            config.qkv_bias,
            initializer,
        )
        self.heads, self.head_size = heads, size
        self.is_shared = mesh.tp > config.num_key_value_heads
        # Used only when heads are shared, and then every rank reads exactly one.
        self.sent = [int(other.key_values.start in heads.owned_key_values) for other in ranks]
        self.received = [int(heads.key_values.start in other.owned_key_values) for other in ranks]

    def forward(  # type: ignore[override]
        self, hidden: Tensor, lengths: Lengths = None, dropouts: Dropouts | None = None
    ) -> Sequence[Tensor]:
        """q, k and v as [s, b, heads, d]: strided views of one product."""
        return self.split(super().forward(hidden, lengths, dropouts))

    def split(self, product: Tensor) -> Sequence[Tensor]:
        projected = product.unflatten(2, (-1, self.head_size))
        queries, owned = len(self.heads.queries), len(self.heads.owned_key_values)
        if not self.is_shared:
            return projected.split([queries, owned, owned], dim=2)
        query, pair = projected.split([queries, 2 * owned], dim=2)
        copies = pair.unflatten(2, (owned, 2)).movedim(2, 0).expand(sum(self.sent), -1, -1, -1, -1)
        pair = collectives.all_to_all(copies, self.group, self.sent, self.received).squeeze(0)
        return query, *torch.split(pair, 1, dim=2)
