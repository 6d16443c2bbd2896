"""Direct preference optimization (DPO). The reference is the model that the run starts from.

A pair's margin is the log-probability of its chosen reply minus that of its rejected one. The reference's margins are
computed once and saved with the run, so no second model is ever in memory.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from megatron.checkpointing.native import NativeCheckpoint
from megatron.checkpointing.source import Source
from megatron.errors import UsageError
from megatron.kernels.transfer import to_device
from megatron.model import GPTModel
from megatron.training.finetuning.rows import PackedRow
from megatron.training.finetuning.splits import Split
from megatron.training.finetuning.supervised import SupervisedTask
from megatron.training.logs import LOSS
from megatron.training.starting_point import find_gpt
from megatron.training.task import Loss, token_losses

if TYPE_CHECKING:
    from megatron.training.loop import Trainer

MARGIN, ACCURACY = "reward margin", "reward accuracy"
Margins = dict[str, float]  # by the record's number, which JSON needs as text


class PreferenceTask(SupervisedTask):
    statistics = (MARGIN, ACCURACY)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reference: dict[str, Margins] = {}  # by the data's fingerprint
        self._measured: list[tuple[list[int], Tensor]] | None = None  # a list while the reference runs

    def begin(self, trainer: "Trainer", checkpoint: Source | None) -> None:
        super().begin(trainer, checkpoint)
        has_trained = trainer.progress.iteration > 0
        if has_trained:
            assert isinstance(checkpoint, NativeCheckpoint)
            self._reference = checkpoint.manifest["objective"]["reference_margins"]
        for split, records in self._needed_records(trainer):
            known = self._reference.setdefault(split.records.fingerprint, {})
            missing = [record for record in records if str(record) not in known]
            if missing and has_trained:
                raise UsageError(
                    f"the run now takes {len(missing)} pairs that it did not when it began, and it no longer has the "
                    "reference model to score them; restore its data and length, or add --finetune to begin a new "
                    "run with the present weights as the reference"
                )
            if missing:
                known.update(self._measure(trainer, split, missing))

    def _needed_records(self, trainer: "Trainer") -> Iterator[tuple[Split, list[int]]]:
        """The first epoch has every record that training takes."""
        if (train := trainer.train_data) is not None:
            schedule, progress = trainer.schedule, trainer.progress
            end = progress.consumed_samples  # of the run, whose steps need not all be of one size
            for _ in range(progress.iteration, schedule.train_iters):
                end += schedule.batch_size(end)
            yield train, train.take(0, min(len(train), end))
        for split in (trainer.valid_data, trainer.test_data):
            if split is not None:
                yield split, split.take(0, self.run.loop.eval_iters * self.run.schedule.global_batch_size)

    @torch.no_grad()
    def _measure(self, trainer: "Trainer", split: Split, records: list[int]) -> Margins:
        reader, size = self.reader(split, 0, trainer), self.run.schedule.global_batch_size
        self._measured = []
        with tqdm(
            desc="scoring with the reference", total=len(records), unit=" pairs", disable=not trainer.is_printer
        ) as bar:
            for start in range(0, len(records), size):
                batch = reader.batch_of(records[start : start + size])
                trainer.run_batch(batch, trains=False).read()
                bar.update(batch.samples)
        own = {
            str(record): margin
            for row, margins in self._measured
            for record, margin in zip(row, margins.tolist(), strict=True)
        }
        self._measured = None
        return {
            record: margin for theirs in trainer.mesh.world.gather_objects(own) for record, margin in theirs.items()
        }

    def loss(self, batches: Iterator[PackedRow], model: nn.Module) -> Loss:
        row, gpt = self.next_row(batches), find_gpt(model)
        losses = token_losses(model, row.batch, **row.call_options())
        if not gpt.stage.is_last:
            return losses, {}
        margins = _margins(losses, row, gpt)
        if self._measured is not None:
            self._measured.append((row.records, margins))
            return margins.sum(), {}
        known = self._reference[row.source.fingerprint]
        reference = torch.tensor([known[str(record)] for record in row.records], dtype=torch.float64, device="cpu")
        rewards = self.run.finetuning.dpo_beta * (margins - to_device(reference, margins.device))
        loss = -F.logsigmoid(rewards).sum().float() * row.per_record
        statistics = {MARGIN: rewards.sum() * row.per_record, ACCURACY: (rewards > 0).double().sum() * row.per_record}
        return loss, {LOSS: loss, **statistics}

    def state(self) -> dict[str, Any]:
        return {"objective": super().state()["objective"] | {"reference_margins": self._reference}}


def _margins(losses: Tensor, row: PackedRow, gpt: GPTModel) -> Tensor:
    """`losses` are the ranks' parts of the row end to end. Its conversations are chosen and rejected ones in turn."""
    assert row.batch.attention_mask is not None
    cut = gpt.mesh.cut(losses.size(1), gpt.config.chunk_size)
    conversations = to_device(cut.by_rank(row.batch.attention_mask[0]) - 1, losses.device)
    count, sides = int(row.batch.attention_mask.max()), 2 * len(row.records)  # fillers may follow the pairs
    # In float64, since a margin is a small difference of two long sums.
    sums = losses.new_zeros(count, dtype=torch.float64).index_add(0, conversations, losses[0].double())
    return sums[1:sides:2] - sums[:sides:2]
