"""The training loop."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from megatron.checkpointing import companions
from megatron.checkpointing.source import Source
from megatron.data.batch import make_batch
from megatron.data.gpt_dataset import SampleDataset
from megatron.data.loader import build_datasets, micro_batches
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.kernels.dropout import derive_seed
from megatron.model import GPTModel
from megatron.parallel import Mesh, launch
from megatron.parallel.slices import uninitialized
from megatron.run_config import RunConfig
from megatron.training import resume
from megatron.training.engine import Engine
from megatron.training.logs import StepReport, TrainingLog
from megatron.training.schedule import Schedule
from megatron.training.starting_point import fitted_model
from megatron.training.stopping import EarlyExit

MAX_SKIPS = 10  # in a row


class Trainer:
    """One run on one rank. Everything that can be refused is refused before the model is built."""

    def __init__(self, run: RunConfig, mesh: Mesh, checkpoint: Source | None = None) -> None:
        self.mesh, self.device = mesh, launch.local_device()
        self.early_exit = EarlyExit(run.loop, mesh.world)
        self.tokenizer = build_tokenizer(run.tokenizer)
        self.run = run = replace(run, model=fitted_model(run, self.tokenizer.vocab_size, checkpoint))
        self.schedule = Schedule(run.schedule, run.data.seq_length, mesh.dp)
        self.progress = resume.restore_progress(checkpoint, run, self.schedule)
        resume.check_destination(run.checkpoint, self.progress.iteration, mesh.world)
        self.train_data, self.valid_data, self.test_data = build_datasets(
            run.data, self._sample_counts(), run.loop.seed
        )
        self._report_missing_data()
        self.files: companions.Files = {}
        if run.checkpoint.save and mesh.world.rank == 0:
            is_inherited = checkpoint and checkpoint.tokenizer == run.tokenizer and checkpoint.companions
            own = None if is_inherited else run.tokenizer
            self.files = companions.gather(checkpoint.companions if checkpoint else {}, own)
        self.log = TrainingLog(run, train_iters=self.schedule.train_iters, active=self._is_printer)

        torch.manual_seed(run.loop.seed)
        with uninitialized() if checkpoint else nullcontext():
            self.engine = Engine(lambda: GPTModel(run.model, mesh=mesh), run.model, run.optimizer, mesh)
        if checkpoint:
            resume.restore_tensors(checkpoint, run, self.engine)
            self._say(f"loaded {checkpoint.folder}; starting at iteration {self.progress.iteration}")
            for note in checkpoint.notes:
                self._say(note)
            if self.tokenizer.vocab_size != run.model.vocab_size:
                self._say(
                    f"the model has {run.model.vocab_size} words, and the tokenizer only {self.tokenizer.vocab_size}"
                )
            if changes := resume.order_changes(checkpoint, run, self.schedule):
                self._say(f"warning: the order of the samples may have changed: {'; '.join(changes)}")
        elif run.checkpoint.load:
            self._say(f"--load {run.checkpoint.load} holds no checkpoint yet; starting from random weights")
        self._say(f"training on {self.device.type} with {mesh}")

    @property
    def _is_printer(self) -> bool:
        return self.mesh.world.rank == self.mesh.world.size - 1

    def _say(self, message: str) -> None:
        if self._is_printer:
            print(f"> {message}", flush=True)

    def _sample_counts(self) -> tuple[int, int, int]:
        """The counts decide the order of the samples, so they are Megatron-DeepSpeed's."""
        loop = self.run.loop
        draw = loop.eval_iters * self.run.schedule.global_batch_size
        draws = 1 + (self.schedule.train_iters // loop.eval_interval if loop.eval_interval else 0)
        return 0 if loop.skip_train else self.schedule.train_samples, draws * draw, draw

    def _report_missing_data(self) -> None:
        if self.run.loop.skip_train and self.valid_data is None and self.test_data is None:
            raise UsageError("--skip-train leaves nothing to do: it needs --eval-iters, and validation or test data")
        if self.run.loop.eval_iters and self.valid_data is None:
            self._say("there is no validation data, so no validation loss is reported")

    def fit(self) -> None:
        """Train to the end and evaluate, or train to an early exit."""
        with ExitStack() as stack:
            stack.callback(self.log.close)
            valid = None
            if self.valid_data is not None:
                valid = stack.enter_context(self._batches(self.valid_data, self.progress.consumed_valid_samples))
            if self.train_data is not None:
                train = stack.enter_context(self._batches(self.train_data, self.progress.consumed_samples))
                is_finished = self._train(train, valid)
                peak = max(self.mesh.world.gather_ints(launch.peak_memory()))
                self._say(f"peak memory: {peak / 2**20:.0f} MiB on the fullest rank")
                if not is_finished:
                    return
            if valid:
                self._evaluate(valid, "validation", final=True)
            if self.test_data is not None:
                self._evaluate(stack.enter_context(self._batches(self.test_data, 0)), "test", final=True)

    def _train(self, train: Iterator[Tensor], valid: Iterator[Tensor] | None) -> bool:
        """Whether the run reached its end."""
        progress, loop, saving = self.progress, self.run.loop, self.run.checkpoint
        # A dynamic loss scale falls with each skip, and DeepSpeed gives up when it reaches its minimum.
        can_recover, skips = self.run.model.fp16 and not self.run.optimizer.loss_scale, 0
        while not self._is_finished:
            report = self.step(train)
            self.log.step(report)
            skips = skips + 1 if report.skipped else 0
            if skips == MAX_SKIPS and not can_recover:
                raise UsageError(
                    f"the run has diverged: the norm was not finite in iterations {progress.iteration - skips + 1} "
                    f"to {progress.iteration}; resume from an earlier checkpoint with a lower --lr or --loss-scale"
                )
            if valid and loop.eval_interval and progress.iteration % loop.eval_interval == 0:
                self._evaluate(valid, "validation", final=False)
            reason = self.early_exit.reason(progress.iteration)
            is_due = saving.save_interval and progress.iteration % saving.save_interval == 0
            if saving.save and (is_due or reason or self._is_finished):
                self._say(f"saved {resume.save(self.run, progress, self.schedule, self.engine, self.files)}")
            if reason:
                self._say(f"exiting at iteration {progress.iteration}: {reason}")
                return False
        return True

    @property
    def _is_finished(self) -> bool:
        return self.schedule.finished(self.progress.iteration, self.progress.consumed_tokens)

    def step(self, batches: Iterator[Tensor]) -> StepReport:
        """One update, on a global batch."""
        start, progress, schedule = time.perf_counter(), self.progress, self.schedule
        batch_size = schedule.batch_size(progress.consumed_samples)
        count = batch_size // (self.run.schedule.micro_batch_size * self.mesh.dp)
        torch.manual_seed(derive_seed(progress.dropout_seed, "iteration", progress.iteration))
        self.engine.model.train()
        losses = []
        for _ in range(count):
            loss = self._loss(next(batches))
            self.engine.backward(loss, count)
            losses.append(loss.detach())
        update = self.engine.step(schedule.learning_rate, schedule.weight_decay)

        if not update.skipped:
            schedule.advance(batch_size, progress.consumed_tokens)
        progress.iteration += 1
        progress.consumed_samples += batch_size
        progress.consumed_tokens += batch_size * self.run.data.seq_length
        logging = self.run.logging
        is_drawn = logging.tensorboard_dir and progress.iteration % logging.tensorboard_log_interval == 0
        wants_statistics = is_drawn and logging.log_optimizer_states_to_tensorboard
        return StepReport(
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            consumed_tokens=progress.consumed_tokens,
            batch_size=batch_size,
            loss=self._mean(losses),
            learning_rate=schedule.learning_rate,
            **update._asdict(),
            seconds=time.perf_counter() - start,
            params_norm=self.engine.state.norm() if logging.log_params_norm else None,
            optimizer_stats=self.engine.state.statistics() if wants_statistics else {},
        )

    @torch.no_grad()
    def _evaluate(self, batches: Iterator[Tensor], split: str, final: bool) -> None:
        progress = self.progress
        samples = self.run.loop.eval_iters * self.run.schedule.global_batch_size
        self.engine.model.eval()
        count = samples // (self.run.schedule.micro_batch_size * self.mesh.dp)
        self.log.validation(
            self._mean([self._loss(next(batches)) for _ in range(count)]),
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            consumed_tokens=progress.consumed_tokens,
            samples=samples if final else None,
            split=split,
        )
        if split == "validation":
            progress.consumed_valid_samples += samples

    def _batches(self, dataset: SampleDataset, consumed: int) -> closing[Generator[Tensor, None, None]]:
        """Ranks that work on one sample each read it for themselves."""
        place = {"dp_rank": self.mesh.dp_rank, "dp_size": self.mesh.dp, "consumed_samples": consumed}
        return closing(
            micro_batches(dataset, self.run.data, micro_batch_size=self.run.schedule.micro_batch_size, **place)
        )

    def _loss(self, text: Tensor) -> Tensor:
        batch = make_batch(text.to(self.device), self.run.data, self.tokenizer.eod)
        tokens, positions, labels = (
            None if whole is None else self.mesh.split(whole, dim=1, config=self.run.model)
            for whole in (batch.tokens, batch.position_ids, batch.labels)
        )
        loss, _ = self.engine(tokens, positions, batch.attention_mask, labels=labels, loss_mask=batch.loss_mask)
        return loss

    def _mean(self, losses: list[Tensor]) -> float:
        return self.mesh.dp_group.all_reduce(torch.stack(losses).mean()).item() / self.mesh.dp
