"""From the last hidden states to logits or losses."""

from torch import Tensor

from megatron.execution.chunked_loss import Targets, chunked_loss
from megatron.execution.chunks import Chunks, as_chunks
from megatron.execution.context import Context
from megatron.kernels.loss import target_rows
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
        """With `labels` and `context`, it runs in FPDT's chunks.

        Labels, factors and losses are in the tokens' true order for `Chunks`, and in `by_tp_rank`'s for a tensor.
        """
        if context is None or labels is None:
            assert isinstance(hidden, Tensor)
            return super().forward(hidden, lengths, labels, factors)
        if isinstance(hidden, Chunks):
            return self._in_chunks(hidden, labels, factors, context)
        chunks, labels = as_chunks(hidden, context), context.in_order(labels)
        if factors is None:
            return context.by_tp_rank(self._in_chunks(chunks, labels, None, context))
        return self._in_chunks(chunks, labels, context.in_order(factors), context)

    def _in_chunks(self, hidden: Chunks, labels: Tensor, factors: Tensor | None, context: Context) -> Tensor:
        lengths = context.sp_cut.held_by(context.mesh.sequence_rank)
        by_chunk = self.checked_labels(labels).split(lengths)
        rows = [target_rows(part, self.weight.device) for part in labels.split(lengths)]
        tp_lengths = [context.chunk_tp_lengths(index) for index in range(context.chunk_count)]
        targets = Targets(by_chunk, rows, tp_lengths, self.group, self.vocabulary(), self.fused_kernels)
        return chunked_loss(hidden, self.autocast(self.weight), targets, factors)
