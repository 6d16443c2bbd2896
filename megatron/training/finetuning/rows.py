"""A step's conversations as micro-batches. Each rank makes the same plan from the lengths, and waits for no other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron.config.run import RunConfig
from megatron.data.batch import Batch
from megatron.data.chats import Conversation
from megatron.data.packing import Row, pack, plan_rows
from megatron.execution.balance import BalanceGroups
from megatron.parallel import Mesh
from megatron.parallel.sequence.cut import chunk_lengths
from megatron.training.batches import GlobalBatch
from megatron.training.finetuning.splits import Records, Split
from megatron.training.sizes import flops_per_token
from megatron.training.task import call_options


class PackedRow(NamedTuple):
    """A micro-batch. The loop takes the plain mean of the micro-batches' losses over all ranks."""

    batch: Batch
    source: Records
    records: list[int]  # in the row's order. A row that only keeps its rank in step with the others has none
    # A sum over this row's targets, or over its records, times this is the row's part in that mean.
    per_target: float
    per_record: float
    # Each conversation is balanced by itself, so that the experts' loss does not depend on how the rows are packed.
    balance_groups: BalanceGroups

    def call_options(self) -> dict[str, Any]:
        return {**call_options(self.batch), "balance_groups": self.balance_groups}


class PackedBatches:
    def __init__(self, split: Split, consumed: int, run: RunConfig, mesh: Mesh, stages: int) -> None:
        self._split, self._consumed = split, consumed
        self._model, self._mesh, self._stages = run.model, mesh, stages
        # A micro-batch's rows lie end to end, so none needs padding.
        self._capacity = run.schedule.micro_batch_size * run.data.seq_length
        self._row_length = run.data.seq_length
        # From stage 2 on, ZeRO communicates inside a pass, so the ranks' passes must have the same shape.
        self._shared_chunk_size = run.model.chunk_size if run.optimizer.zero_stage >= 2 else None

    def read(self, samples: int) -> GlobalBatch:
        records = self._split.take(self._consumed, samples)
        self._consumed += len(records)
        return self.batch_of(records)

    def batch_of(self, records: Sequence[int]) -> GlobalBatch:
        source, mesh = self._split.records, self._mesh
        lengths = source.lengths[list(records)].astype(np.int64)
        plan = plan_rows(lengths.sum(1), self._costs(lengths).sum(1), self._capacity, mesh.dp)
        own_rows = [[records[place] for place in row] for row in plan[mesh.dp_rank]]
        least = [self._least_length(lengths, rows) for rows in zip(*plan, strict=True)]
        all_rows = len(own_rows) * mesh.dp
        targets = int(source.target_counts[list(records)].sum())

        def packed(row: list[int], least_length: int) -> PackedRow:
            conversations = [each for record in row for each in source[record]]
            held = sum(len(each.tokens) for each in conversations)
            conversations += self._fillers(least_length - held if held else max(least_length, mesh.model_group.size))
            batch = pack(conversations)
            assert batch.attention_mask is not None
            without_fillers = batch.attention_mask.clone()
            without_fillers[:, held:] = 0
            groups = BalanceGroups(without_fillers, all_rows / int(lengths.sum()))
            return PackedRow(batch, source, row, all_rows / targets, all_rows / len(records), groups)

        return GlobalBatch(
            micro_batches=[map(packed, own_rows, least) for _ in range(self._stages)],
            count=len(own_rows),
            samples=len(records),
            tokens=int(lengths.sum()),
            sample_length=round((lengths**2).sum() / lengths.sum()),
        )

    def _costs(self, lengths: np.ndarray) -> np.ndarray:
        """Each conversation's FLOPs. Attention's grow with the square of its length."""
        fixed = flops_per_token(self._model, 0)
        return lengths * (fixed + float(flops_per_token(self._model, 1) - fixed) * lengths)

    def _least_length(self, lengths: np.ndarray, rows: Sequence[Row]) -> int:
        """Of rows that run side by side, so that FPDT cuts each into as many chunks as the longest."""
        if self._shared_chunk_size is None:
            return 0
        longest = max(int(lengths[row].sum()) for row in rows)
        return sum(chunk_lengths(longest, self._shared_chunk_size)[:-1]) + 1

    def _fillers(self, tokens: int) -> list[Conversation]:
        """Conversations without targets, which are short enough for the model's positions."""
        lengths = chunk_lengths(tokens, self._row_length) if tokens > 0 else []
        return [Conversation(np.zeros(length, np.int64), np.zeros(length, bool)) for length in lengths]

    def close(self) -> None:
        """It holds nothing open."""
