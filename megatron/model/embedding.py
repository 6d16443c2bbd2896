"""From token ids to the first hidden states."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.chunks import Chunks
from megatron.execution.context import Context
from megatron.execution.hooks import is_stock
from megatron.execution.tokenwise import map_chunks
from megatron.kernels import Dropout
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

    def forward(self, input_ids: Tensor, context: Context, *, in_chunks: bool = False) -> Tensor | Chunks:
        """[b, s] to [s, b, h]. Ask `makes_chunks` before passing `in_chunks`."""
        return self._in_chunks(input_ids, context) if in_chunks else self._embed(input_ids, context)

    def _embed(self, input_ids: Tensor, context: Context) -> Tensor:
        return self.place(self.word_embeddings(context.by_tp_rank(input_ids.T), context.tp_lengths), context)

    def _in_chunks(self, input_ids: Tensor, context: Context) -> Chunks:
        # Checking ids and positions on a GPU would make the host wait for each chunk. Backward reads the copies again.
        ids = input_ids.to("cpu", copy=True).split(context.sp_cut.held_by(context.mesh.sp_rank), dim=1)
        if self.position_embeddings is not None:
            context = replace(context, positions=context.positions.to("cpu", copy=True))
        context = replace(context, rotation=None)

        def run(index: int, _: Tensor) -> Tensor:
            # Within one chunk, the TP ranks' tokens are in order as they are.
            return self._embed(ids[index], replace(context.chunk(index), tp_cut=None))

        return map_chunks(run, self, None, context)

    def place(self, hidden: Tensor, context: Context) -> Tensor:
        """The tokens' embeddings, [s, b, h], with their positions and dropout."""
        lengths = context.tp_lengths
        if self.position_embeddings is not None:
            positions = self.position_embeddings(context.by_tp_rank(context.positions.T))
            hidden = hidden + (collectives.split(positions, self.group, lengths) if lengths else positions)
        dropout = _dropout(context)
        return dropout(hidden) if dropout else hidden


def makes_chunks(embedding: nn.Module, context: Context) -> bool:
    """Dropout draws one mask for all of a rank's tokens, and torch cannot draw a part of that mask."""
    return _dropout(context) is None and is_stock(embedding, Embedding, VocabParallelEmbedding, PositionEmbedding)


def _dropout(context: Context) -> Dropout | None:
    return context.hidden_dropout("embedding", rate=context.config.embedding_dropout)
