"""From token ids to the first hidden states."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.execution.chunks import Chunks, add_chunks, as_chunks, as_tensor, joined_if_watched
from megatron.execution.context import Context
from megatron.execution.hooks import is_stock
from megatron.execution.tokenwise import map_chunks
from megatron.kernels import Dropout
from megatron.kernels.transfer import to_device
from megatron.parallel import collectives
from megatron.parallel.group import Group
from megatron.parallel.initialization import Initializer
from megatron.parallel.layers import Lengths
from megatron.parallel.mesh import Mesh
from megatron.parallel.slices import Layout, Slice, SlicedModule
from megatron.parallel.vocabulary import VocabParallelEmbedding


class WordEmbedding(VocabParallelEmbedding):
    def forward(  # type: ignore[override]
        self, ids: Tensor, lengths: Lengths = None, *, context: Context | None = None
    ) -> Tensor | Chunks:
        """With `context`, it runs in FPDT's chunks."""
        if context is None:
            return super().forward(ids, lengths)
        return _look_up_in_chunks(self, super().forward, ids, context)


class PositionEmbedding(SlicedModule):
    def __init__(self, config: ModelConfig, initializer: Initializer) -> None:
        super().__init__()
        if not config.max_position_embeddings:
            raise UsageError("learned positions need --max-position-embeddings; set it, or use rotary positions")
        self.limit = config.max_position_embeddings
        layout = Layout([Slice.whole("position_embeddings.weight", self.limit, config.hidden_size)], sharded=False)
        values = initializer.normal(layout, config.init_method_std, config.params_dtype)
        self.weight = self.new_parameter("weight", layout, values)

    def forward(self, positions: Tensor, *, context: Context | None = None) -> Tensor | Chunks:
        """With `context`, it runs in FPDT's chunks, and gives only the tokens that this TP rank holds."""
        if context is None:
            return self._look_up(positions)

        group = context.mesh.tp_group

        def own_vectors(chunk: Tensor, lengths: Lengths) -> Tensor:
            return _own_tokens(self._look_up(chunk), group, lengths)

        return _look_up_in_chunks(self, own_vectors, positions, context)

    def _look_up(self, positions: Tensor) -> Tensor:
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
        self.word_embeddings = WordEmbedding(config, mesh, "word_embeddings", initializer)
        self.position_embeddings = PositionEmbedding(config, initializer) if config.learned_positions else None

    def forward(self, input_ids: Tensor, context: Context, *, keeps_chunks: bool = False) -> Tensor | Chunks:
        """[b, s] to [s, b, h]. With `keeps_chunks`, the result may be FPDT's chunks."""
        ids = context.by_tp_rank(input_ids.T)
        if not self._runs_in_chunks(context):
            return self.place(self.word_embeddings(ids, context.tp_lengths), context)
        hidden = self.word_embeddings(ids, context.tp_lengths, context=context)
        if self.position_embeddings is not None:
            positions = self.position_embeddings(context.by_tp_rank(context.positions.T), context=context)
            hidden = add_chunks(as_chunks(hidden, context), as_chunks(positions, context))
        return hidden if keeps_chunks else as_tensor(hidden)

    def _runs_in_chunks(self, context: Context) -> bool:
        """Dropout draws one mask for all of a rank's tokens, and torch cannot draw a part of that mask."""
        return (
            context.chunk_count > 1
            and _dropout(context) is None
            and type(self) is Embedding
            and is_stock(self.word_embeddings, WordEmbedding)
            and (self.position_embeddings is None or is_stock(self.position_embeddings, PositionEmbedding))
        )

    def place(self, hidden: Tensor, context: Context) -> Tensor:
        """The tokens' embeddings, [s, b, h], with their positions and dropout."""
        if self.position_embeddings is not None:
            positions = self.position_embeddings(context.by_tp_rank(context.positions.T))
            hidden = hidden + _own_tokens(positions, self.group, context.tp_lengths)
        dropout = _dropout(context)
        return dropout(hidden) if dropout else hidden


def _look_up_in_chunks(
    table: nn.Module, look_up: Callable[[Tensor, Lengths], Tensor], indices: Tensor, context: Context
) -> Tensor | Chunks:
    """`indices` are [s, b], in the order of `by_tp_rank`. Within one chunk, that is the tokens' true order."""
    # Checking indices on a GPU would make the host wait for each chunk. Backward reads the copy again.
    chunks = context.in_order(indices.to("cpu", copy=True)).split(context.sp_cut.held_by(context.mesh.sequence_rank))
    lengths = [context.chunk_tp_lengths(index) for index in range(context.chunk_count)]
    vectors = map_chunks(lambda index, _: look_up(chunks[index], lengths[index]), table, None, context)
    return joined_if_watched(table, vectors)


def _own_tokens(vectors: Tensor, group: Group, lengths: Lengths) -> Tensor:
    return collectives.split(vectors, group, lengths) if lengths else vectors


def _dropout(context: Context) -> Dropout | None:
    return context.hidden_dropout("embedding", rate=context.config.embedding_dropout)
