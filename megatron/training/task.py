"""What a run trains: its data, its model and its loss. A script brings a task of its own to the same loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from megatron.checkpointing import hf_files
from megatron.checkpointing.source import Source
from megatron.config import ModelConfig
from megatron.config.run import RunConfig
from megatron.data.batch import Batch, document_lengths, make_batch
from megatron.data.loader import build_datasets, corpus_fingerprints, micro_batches
from megatron.data.tokenizer import Tokenizer
from megatron.model import GPTModel
from megatron.parallel.initialization import Initializer
from megatron.parallel.links import TensorSpec
from megatron.parallel.sequence.cut import Cut
from megatron.parallel.stage import Stage
from megatron.training.batches import BatchReader, EqualBatches
from megatron.training.starting_point import find_gpt, fitted_model
from megatron.training.timers import Timers

if TYPE_CHECKING:
    from megatron.training.loop import Trainer

Loss = tuple[Tensor, Mapping[str, Any]]  # what is minimised, and what is logged in its place, by name


class Task:
    """Next-token prediction on indexed datasets."""

    statistics: tuple[str, ...] = ()  # the names in a `Loss` that are logged beside the losses, and are none

    def __init__(self, run: RunConfig, tokenizer: Tokenizer, timers: Timers) -> None:
        self.run, self.tokenizer, self.timers = run, tokenizer, timers
        self._cut_length: int | None = None

    def config(self, checkpoint: Source | None) -> ModelConfig:
        """The model that the flags describe."""
        model = fitted_model(self.run, self.tokenizer.vocab_size, checkpoint)
        if checkpoint and self.run.checkpoint.finetune:
            model = replace(model, embedding_padding_id=hf_files.padding_id(checkpoint, self.run.tokenizer))
        return model

    def datasets(self, samples: tuple[int, int, int]) -> Sequence[Any]:
        """For training, validation and test; None where there is none."""
        return build_datasets(self.run.data, samples, self.run.loop.seed)

    def fingerprints(self, dataset: Any) -> dict[str, str]:
        """Of the training data, by name, so that a resumed run notices when it has changed."""
        return corpus_fingerprints(dataset)

    def files(self, checkpoint: Source | None) -> hf_files.Files:
        """What each checkpoint carries beside its tensors."""
        return hf_files.for_run(checkpoint, self.run.tokenizer)

    def reader(self, dataset: Any, consumed: int, trainer: "Trainer") -> BatchReader:
        """The batches that follow so many samples."""
        stream = micro_batches(
            dataset,
            self.run.data,
            consumed_samples=consumed,
            micro_batch_size=self.run.schedule.micro_batch_size,
            dp_rank=trainer.mesh.dp_rank,
            dp_size=trainer.mesh.dp,
            shuffled_for=trainer.progress.shuffled_for,
        )
        return EqualBatches(stream, self.run, trainer.mesh.dp, len(trainer.stages))

    def model(self, config: ModelConfig, stage: Stage, initializer: Initializer) -> nn.Module:
        return GPTModel(config, mesh=stage.mesh, stage=stage, initializer=initializer)

    def loss(self, batches: Iterator[Any], model: nn.Module) -> Loss:
        """Of the next micro-batch. A stage before the last gives what its model returns."""
        with self.timers("batch-generator", log_level=2):
            batch = make_batch(next(batches)["text"], self.run.data, self.tokenizer.eod)
        return mean_loss(model, batch, **call_options(batch)), {}

    def adds_balance_loss(self, model: nn.Module) -> bool:
        """Whether `loss` includes the experts' balance loss. Otherwise the loop adds it."""
        return False

    def count_targets(self, micro_batch: Any) -> int:
        """The number of tokens over which `loss` takes its mean."""
        return int(make_batch(micro_batch["text"], self.run.data, self.tokenizer.eod).loss_mask.count_nonzero())

    def hidden_spec(self, model: nn.Module) -> TensorSpec | None:
        """Of the hidden states that pass between stages. None if they may vary: a header then travels with each."""
        if type(self).loss is not Task.loss:
            return None  # a script, for one, may cut its samples to any length
        return hidden_spec_of(model, self._cut_length or self.run.data.seq_length, self.run.schedule.micro_batch_size)

    def expect_length(self, length: int) -> None:
        """Under a curriculum, called before each batch with the number of tokens in its samples."""
        self._cut_length = length

    def observe(self, trainer: "Trainer") -> None:
        """Called before the providers above, and whenever the run's counts have moved."""

    def begin(self, trainer: "Trainer", checkpoint: Source | None) -> None:
        """Called once the weights are loaded, before the first batch."""

    def evaluated(self, trainer: "Trainer") -> None:
        """Called after each evaluation."""

    def state(self) -> dict[str, Any]:
        """Keys of the task's own for each checkpoint's manifest."""
        return {}


def call_options(batch: Batch) -> dict[str, Any]:
    """The batch stays on the host, and the loop seeds all ranks alike, so the model has nothing to wait for."""
    return {"sequence_length": batch.tokens.size(1), "dropout_seed": int(torch.randint(2**62, (), device="cpu"))}


def mean_loss(model: nn.Module, batch: Batch, **options: Any) -> Tensor:
    """The batch holds whole sequences. `options` go to the model."""
    return token_losses(model, batch, loss_mask=batch.loss_mask, **options)


def token_losses(model: nn.Module, batch: Batch, **options: Any) -> Tensor:
    """[b, s], with the parts of the ranks that share a sequence end to end."""
    gpt = model if isinstance(model, GPTModel) else find_gpt(model)
    own_part = partial(gpt.mesh.split, dim=1, config=gpt.config)
    tokens, labels = own_part(batch.tokens), own_part(batch.labels)
    positions = None if batch.position_ids is None else own_part(batch.position_ids)
    if batch.position_ids is not None and gpt.config.rope_scaling == "longrope":
        # Otherwise the longest document of a micro-batch would choose the angles of all the others.
        options["rotary_lengths"] = own_part(document_lengths(batch.position_ids))
    return model(tokens, positions, batch.attention_mask, labels=labels, **options)[0]


def hidden_spec_of(model: nn.Module, length: int, rows: int) -> TensorSpec:
    """Of this rank's share of a micro-batch's hidden states."""
    gpt = find_gpt(model)
    config, mesh = gpt.config, gpt.mesh
    cut = mesh.cut(length, config.chunk_size)
    tokens = cut.lengths[mesh.sequence_rank]
    if config.sequence_parallel:
        tokens = Cut.even(cut.held_by(mesh.sequence_rank), mesh.tp).lengths[mesh.tp_rank]
    return TensorSpec((tokens, rows, config.hidden_size), config.params_dtype)
