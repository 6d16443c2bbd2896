"""From token ids to the first hidden states."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.context import Context
from megatron.kernels.transfer import to_device
from megatron.parallel import collectives
from megatron.parallel.initialization import Initializer
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule
from megatron.parallel.vocabulary import VocabParallelEmbedding


class PositionEmbedding(SlicedModule):
    def __init__(self, config: ModelConfig, initializer: Initializer) -> None:
        super().__init__()
        if not config.max_position_embeddings:
            raise UsageError("learned positions need --max-position-embeddings; set it, or use rotary positions")
        self.limit = config.max_position_embeddings
        layout = Layout([Slice.whole("position_embeddings.weight", self.limit, config.hidden_size)], sharded=False)
        values = initializer.normal(layout, config.init_method_std, config.params_dtype)
        self.weight = self.new_parameter("weight", layout, values)

    def forward(self, positions: Tensor) -> Tensor:
        outside = (positions < 0) | (positions >= self.limit)
        if outside.any():
            raise UsageError(
                f"position {int(positions[outside][0])} has no embedding: --max-position-embeddings is {self.limit}"
            )
        return F.embedding(to_device(positions.long(), self.weight.device), self.weight)


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh, initializer: Initializer) -> None:
        super().__init__()
        self.group = mesh.tp_group
        self.word_embeddings = VocabParallelEmbedding(config, mesh, "word_embeddings", initializer)
        self.position_embeddings = PositionEmbedding(config, initializer) if config.learned_positions else None

    def forward(self, input_ids: Tensor, context: Context) -> Tensor:
        """[b, s] to [s, b, h]."""
        return self.place(self.word_embeddings(context.by_tp_rank(input_ids.T), context.tp_lengths), context)

    def place(self, hidden: Tensor, context: Context) -> Tensor:
        """The tokens' embeddings, [s, b, h], with their positions and dropout."""
        lengths = context.tp_lengths
        if self.position_embeddings is not None:
            positions = self.position_embeddings(context.by_tp_rank(context.positions.T))
            hidden = hidden + (collectives.split(positions, self.group, lengths) if lengths else positions)
        dropout = context.hidden_dropout("embedding", rate=context.config.embedding_dropout)
        return dropout(hidden) if dropout else hidden
