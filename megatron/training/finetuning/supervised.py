"""Supervised fine-tuning: the mean loss over all the targets of a step."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from megatron.checkpointing import hf_files
from megatron.checkpointing.source import Source
from megatron.config.finetune import FinetuneRun
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError
from megatron.training.finetuning.rows import PackedBatches, PackedRow
from megatron.training.finetuning.splits import Split, Splits
from megatron.training.task import Loss, Task, mean_loss
from megatron.training.timers import Timers

if TYPE_CHECKING:
    from megatron.training.loop import Trainer


class SupervisedTask(Task):
    run: FinetuneRun

    def __init__(
        self, run: FinetuneRun, tokenizer: Tokenizer, timers: Timers, splits: Splits, files: hf_files.Files
    ) -> None:
        """`files` go into each checkpoint: the tokenizer's with its chat template, and transformers' configs."""
        super().__init__(run, tokenizer, timers)
        self.splits, self._files = splits, files

    def datasets(self, samples: tuple[int, int, int]) -> Sequence[Split | None]:
        return [split if count else None for split, count in zip(self.splits, samples, strict=True)]

    def fingerprints(self, dataset: Split | None) -> dict[str, str]:
        name = " ".join(self.run.data.data_path or self.run.data.train_data_path)
        return {} if dataset is None else {name: dataset.records.fingerprint}

    def files(self, checkpoint: Source | None) -> hf_files.Files:
        return self._files

    def begin(self, trainer: "Trainer", checkpoint: Source | None) -> None:
        """Ranks with other tokens would plan other rows, and wait for each other."""
        own = [split.records.fingerprint for split in self.splits if split]
        if any(theirs != own for theirs in trainer.mesh.world.gather_objects(own)):
            raise UsageError(
                "the ranks have tokenized the conversations differently: their files differ, or the chat template "
                "writes the date and their caches are from different days; give all of them one --data-cache-path"
            )

    def reader(self, dataset: Split, consumed: int, trainer: "Trainer") -> PackedBatches:
        return PackedBatches(dataset, consumed, trainer.run, trainer.mesh, len(trainer.stages))

    def loss(self, batches: Iterator[PackedRow], model: nn.Module) -> Loss:
        row = self.next_row(batches)
        targets = int(row.batch.loss_mask.sum())
        return mean_loss(model, row.batch, **row.call_options()) * (targets * row.per_target), {}

    def next_row(self, batches: Iterator[PackedRow]) -> PackedRow:
        with self.timers("batch-generator", log_level=2):
            return next(batches)

    def state(self) -> dict[str, Any]:
        return {"objective": {"name": self.run.finetuning.objective, "flags": self.run.kept_flags()}}
