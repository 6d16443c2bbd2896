"""From the last hidden states to logits or losses."""

from torch import Tensor

from megatron.execution.chunked_loss import Targets, chunked_loss
from megatron.execution.chunks import Chunks
from megatron.execution.context import Context
from megatron.parallel.layers import Lengths
from megatron.parallel.vocabulary import VocabParallelOutput


class OutputLayer(VocabParallelOutput):
    def forward(
        self,
        hidden: Tensor | Chunks,
        lengths: Lengths = None,
        labels: Tensor | None = None,
        factors: Tensor | None = None,
        *,
        context: Context | None = None,
    ) -> Tensor:
        """FPDT's chunks need `labels` and `context`. Their labels, factors and losses are in the tokens' true order."""
        if not isinstance(hidden, Chunks):
            return super().forward(hidden, lengths, labels, factors)
        assert labels is not None
        assert context is not None
        by_chunk = self.checked_labels(labels).split(context.sp_cut.held_by(context.mesh.sp_rank))
        tp_lengths = [context.chunk_tp_lengths(index) for index in range(context.chunk_count)]
        targets = Targets(by_chunk, tp_lengths, self.group, self.vocabulary(), self.fused_kernels)
        return chunked_loss(hidden, self.autocast(self.weight), targets, factors)
