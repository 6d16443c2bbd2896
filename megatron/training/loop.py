"""The training loop."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron.checkpointing.source import Source, some
from megatron.config.run import RunConfig
from megatron.data.tokenizer import build_tokenizer
from megatron.errors import UsageError
from megatron.kernels import usage
from megatron.kernels.dropout import derive_seed
from megatron.parallel import Mesh, launch
from megatron.parallel.initialization import UNINITIALIZED, Initializer
from megatron.training import resume
from megatron.training.balance import BatchBalance, layout_warnings
from megatron.training.batches import BatchReader, GlobalBatch, shortened
from megatron.training.departures import departures
from megatron.training.engine import Engine
from megatron.training.frozen_base import FrozenBase
from megatron.training.logs import StepReport, TrainingLog
from megatron.training.losses import MeanLosses
from megatron.training.memory import check_weights_fit
from megatron.training.model_tensors import kept_note
from megatron.training.new_words import new_words_note
from megatron.training.pipeline import Stages, run_passes
from megatron.training.saving import Saver, connect_background_saves
from megatron.training.schedule import Schedule
from megatron.training.starting_point import built_model, with_adapter_of
from megatron.training.stopping import EarlyExit
from megatron.training.task import Loss, Task
from megatron.training.timers import Timers
from megatron.training.token_weights import TokenWeights

MAX_SKIPS = 10  # in a row


def run_timers(run: RunConfig, mesh: Mesh) -> Timers:
    return Timers(run.logging.timing_log_level, run.logging.timing_log_option, mesh.world)


class Trainer:
    """One run on one rank. Everything that can be refused is refused before the model is built."""

    def __init__(
        self,
        run: RunConfig,
        mesh: Mesh,
        checkpoint: Source | None = None,
        task: Task | None = None,
        before_build: Callable[[RunConfig, Mesh], None] = lambda run, mesh: None,
    ) -> None:
        self.mesh, self.device = mesh, launch.local_device()
        self.skips = 0  # the latest steps in a row that were skipped for a gradient that is not finite
        self.early_exit = EarlyExit(run.loop, mesh.world)
        self.task = task or Task(run, build_tokenizer(run.tokenizer), run_timers(run, mesh))
        self._start = checkpoint
        self.tokenizer, self.timers = self.task.tokenizer, self.task.timers
        self.run = run = replace(run, model=self.task.config(checkpoint))
        checkpoint = checkpoint and with_adapter_of(run.model, checkpoint, run.loop.seed)
        if checkpoint is None:  # a checkpoint's sizes are believed only once its files have been checked
            check_weights_fit(run, mesh)
        self.schedule = Schedule(run.schedule, run.data.seq_length, mesh.dp)
        self.progress = resume.restore_progress(checkpoint, run, self.schedule)
        if not run.loop.skip_train:  # which saves nothing, and may evaluate a run that is saving now
            resume.check_destination(run.checkpoint, checkpoint, self.progress.iteration, mesh.world)
            if run.checkpoint.save and run.checkpoint.async_save:
                connect_background_saves(mesh)
        self.log = TrainingLog(run, train_iters=self.schedule.train_iters, active=self.is_printer)
        self.task.observe(self)
        self.train_data, self.valid_data, self.test_data = self.task.datasets(self._sample_counts())
        self._report_missing_data()
        self._note_data()
        is_writer = run.checkpoint.save and mesh.world.rank == 0
        files = self.task.files(checkpoint) if is_writer else {}
        if checkpoint:
            resume.verify_tensors(checkpoint, run, mesh.world)
            check_weights_fit(run, mesh)
        before_build(run, mesh)

        torch.manual_seed(run.loop.seed)
        count = run.parallel.stages_per_rank(run.model.num_layers)
        initializer = UNINITIALIZED if checkpoint else Initializer.default(mesh)
        build = partial(Stages.build, partial(self.task.model, run.model, initializer=initializer), mesh, count)
        self.engine = Engine(build, run.model, run.optimizer, mesh)
        self.stages = list(self.engine.model.children())
        self.flags_model = run.model
        self.run = replace(run, model=built_model(self.stages[0], run, checkpoint))
        base = FrozenBase(checkpoint, self.run.model)
        self.saver = Saver(self.run, mesh, files, self.flags_model, base, self.task.state)
        if not run.loop.skip_train and not self.engine.tensors.trained_names():
            raise UsageError("every parameter of the model is frozen; add --skip-train to evaluate it")
        kept = resume.restore_tensors(checkpoint, run, self.engine) if checkpoint else []
        self._report_start(checkpoint, kept)

    def _report_start(self, checkpoint: Source | None, kept: list[str]) -> None:
        run = self.run
        if checkpoint:
            self._say(f"loaded {checkpoint.folder}; starting at iteration {self.progress.iteration}")
            for note in (*checkpoint.notes, *departures(checkpoint, run, self.schedule)):
                self._say(note)
            if kept:
                self._say(kept_note(checkpoint, kept))
            if grown := new_words_note(checkpoint.config, run.model):
                self._say(grown)
            if self.tokenizer.vocab_size != run.model.vocab_size:
                self._say(
                    f"the model has {run.model.vocab_size} words, and the tokenizer only {self.tokenizer.vocab_size}"
                )
            for warning in resume.data_warnings(checkpoint, run, self.schedule, self.progress):
                self._say(warning)
        elif run.checkpoint.load:
            self._say(f"--load {run.checkpoint.load} holds no checkpoint yet; starting from random weights")
            if re.fullmatch(r"[\w.-]+/[\w.-]+", run.checkpoint.load) and not Path(run.checkpoint.load).parent.exists():
                self._say("if that names a model on the hub, add --finetune")
        if shared := [each.name for each in self.engine.tensors.shared]:
            self._say(f"several pipeline stages hold {some(shared)}, and share the values")
        if (scheduler := run.schedule.deepspeed_scheduler) and not run.schedule.use_checkpoint_opt_param_scheduler:
            self._say(f"the learning rate follows the JSON's {scheduler.type}, which Megatron-DeepSpeed would ignore")
        for warning in layout_warnings(run.model):
            self._say(warning)
        self._say(f"training on {self.device.type} with {self.mesh}")

    @property
    def is_printer(self) -> bool:
        return self.mesh.world.rank == self.mesh.world.size - 1

    def _say(self, message: str) -> None:
        if self.is_printer:
            print(f"> {message}", flush=True)

    def _sample_counts(self) -> tuple[int, int, int]:
        """The counts decide the order of the samples, so they are Megatron-DeepSpeed's."""
        loop = self.run.loop
        train_samples = 0 if loop.skip_train else self.schedule.train_samples
        samples_per_evaluation = loop.eval_iters * self.run.schedule.global_batch_size
        validations = 1  # at the end
        if loop.eval_interval:
            validations += self.schedule.train_iters // loop.eval_interval
        return train_samples, validations * samples_per_evaluation, samples_per_evaluation

    def _note_data(self) -> None:
        """What a resumed run must know to keep the order of the samples, or to say that it cannot."""
        progress, run = self.progress, self.run
        if run.data.dataloader_type != "cyclic":
            progress.shuffled_for = None
        elif progress.shuffled_for is None:
            progress.shuffled_for = [run.schedule.micro_batch_size, self.mesh.dp]
        if self.is_printer or self.mesh.world.rank == 0:  # which writes the manifest
            progress.corpora = self.task.fingerprints(self.train_data)

    def _report_missing_data(self) -> None:
        if self.run.loop.skip_train and self.valid_data is None and self.test_data is None:
            raise UsageError("--skip-train leaves nothing to do: it needs --eval-iters, and validation or test data")
        if self.run.loop.eval_iters and self.valid_data is None:
            self._say("there is no validation data, so no validation loss is reported")

    def fit(self, on_step: Callable[[StepReport], None] = lambda report: None) -> bool:
        """Train to the end and evaluate, or train to an early exit and say False."""
        with ExitStack() as stack:
            stack.callback(self.log.close)
            self.task.begin(self, self._start)
            valid = None
            if self.valid_data is not None:
                valid = stack.enter_context(self._batches(self.valid_data, self.progress.consumed_valid_samples))
            if self.train_data is not None:
                train = stack.enter_context(self._batches(self.train_data, self.progress.consumed_samples))
                usage.take()  # of whatever this process ran before
                is_finished = self._train(train, valid, on_step)
                self._report_saved(self.saver.wait())
                self._report_resources()
                if not is_finished:
                    return False
            if valid:
                self._evaluate(valid, "validation", final=True)
            if self.test_data is not None:
                self._evaluate(stack.enter_context(self._batches(self.test_data, 0)), "test", final=True)
        return True

    def _train(self, train: BatchReader, valid: BatchReader | None, on_step: Callable[[StepReport], None]) -> bool:
        """Whether the run reached its end."""
        progress = self.progress
        loop, saving, logging = self.run.loop, self.run.checkpoint, self.run.logging
        while not self._is_finished:
            report = self.step(train)
            self.log.step(report)
            self._count_skips(report)
            self.task.observe(self)
            on_step(report)
            if logging.timing_log_level and progress.iteration % logging.log_interval == 0:
                self.timers.log(normalizer=logging.log_interval)
            if self.skips == MAX_SKIPS:
                raise UsageError(
                    f"the run has diverged: the norm was not finite in iterations {progress.iteration - MAX_SKIPS + 1} "
                    f"to {progress.iteration}; resume from an earlier checkpoint with a lower --lr or --loss-scale"
                )
            if valid and loop.eval_interval and progress.iteration % loop.eval_interval == 0:
                self._evaluate(valid, "validation", final=False)
            reason = self.early_exit.reason(progress.iteration)
            is_due = saving.save_interval and progress.iteration % saving.save_interval == 0
            self._report_saved(self.saver.poll())
            if saving.save and (is_due or reason or self._is_finished):
                # Weights that give no finite gradient must not displace the ones to go back to.
                self._report_saved(self.saver.save(progress, self.schedule, self.engine, prunes=not self.skips))
            if reason:
                self._say(f"exiting at iteration {progress.iteration}: {reason}")
                return False
        return True

    def _count_skips(self, report: StepReport) -> None:
        """While a dynamic loss scale can still fall, a skip is routine and does not count."""
        options = self.run.optimizer
        is_dynamic = self.run.model.fp16 and not options.loss_scale
        can_fall = is_dynamic and report.loss_scale > options.min_loss_scale
        if report.skipped and not can_fall:
            self.skips += 1
        else:
            self.skips = 0

    def _report_resources(self) -> None:
        by_rank = self.mesh.world.gather_objects(usage.take())
        if kernels := usage.describe(pair for used in by_rank for pair in used):
            self._say(f"kernels that ran: {kernels}")
        peak = max(self.mesh.world.gather_ints(launch.peak_memory()))
        self._say(f"peak memory: {peak / 2**20:.0f} MiB on the fullest rank")

    def _report_saved(self, folders: list[Path]) -> None:
        for folder in folders:
            self._say(f"saved {folder}")

    @property
    def _is_finished(self) -> bool:
        return self.schedule.finished(self.progress.iteration, self.progress.consumed_tokens)

    def step(self, batches: BatchReader) -> StepReport:
        """One update, on a global batch."""
        start = time.perf_counter()
        progress, schedule = self.progress, self.schedule
        batch_size = schedule.batch_size(progress.consumed_samples)
        torch.manual_seed(derive_seed(progress.dropout_seed, "iteration", progress.iteration))
        with self.timers("forward-backward", log_level=1):
            batch = batches.read(batch_size)
            if self.run.schedule.deepspeed_curriculum:
                batch = shortened(batch, schedule.sample_length(progress.iteration + 1))
            losses = self.run_batch(batch, trains=True)
        with self.timers("optimizer", log_level=1):
            update = self.engine.step(schedule.learning_rate, schedule.weight_decay)
        loss, named_losses, statistics = self._read(losses)

        if not update.skipped:
            schedule.advance(batch_size, progress.consumed_tokens)
        progress.iteration += 1
        progress.consumed_samples += batch_size
        progress.consumed_tokens += batch.tokens
        logging = self.run.logging
        is_drawn = logging.writes_scalars and progress.iteration % logging.tensorboard_log_interval == 0
        wants_statistics = is_drawn and logging.log_optimizer_states_to_tensorboard
        return StepReport(
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            consumed_tokens=progress.consumed_tokens,
            batch_size=batch_size,
            loss=loss,
            named_losses=named_losses,
            statistics=statistics,
            tokens=batch.tokens,
            sample_length=batch.sample_length,
            learning_rate=schedule.learning_rate,
            **update._asdict(),
            seconds=time.perf_counter() - start,
            params_norm=self.engine.state.norm() if logging.log_params_norm else None,
            optimizer_stats=self.engine.state.statistics() if wants_statistics else {},
        )

    @torch.no_grad()
    def _evaluate(self, batches: BatchReader, split: str, final: bool) -> None:
        progress = self.progress
        batch = batches.read(self.run.loop.eval_iters * self.run.schedule.global_batch_size)
        loss, named_losses, statistics = self._read(self.run_batch(batch, trains=False))
        self.log.validation(
            named_losses or loss,
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            consumed_tokens=progress.consumed_tokens,
            samples=batch.samples if final else None,
            split=split,
            statistics=statistics,
        )
        self.task.evaluated(self)
        if split == "validation":
            progress.consumed_valid_samples += batch.samples
            self.task.observe(self)

    def _read(self, losses: MeanLosses) -> tuple[float, dict[str, float], dict[str, float]]:
        """The mean loss, the losses that the task named, and its statistics."""
        loss, named = losses.read()
        statistics = {name: named.pop(name) for name in self.task.statistics if name in named}
        statistics |= {name: value for name, value in losses.expert_figures().items() if name not in named}
        return loss, named, statistics

    def _batches(self, dataset: Any, consumed: int) -> closing[BatchReader]:
        return closing(self.task.reader(dataset, consumed, self))

    def run_batch(self, batch: GlobalBatch, trains: bool) -> MeanLosses:
        """Only the last stage's losses mean anything."""
        self.engine.model.train(trains)
        if self.run.schedule.deepspeed_curriculum:
            self.task.expect_length(batch.sample_length)
        balance = BatchBalance(self.run.model, self.mesh)
        with balance.watching(self.engine.model):
            results = self._run_passes(batch, trains, balance)
        return MeanLosses(results, self.mesh.dp_group, balance)

    def _run_passes(self, batch: GlobalBatch, trains: bool, balance: BatchBalance) -> list[Loss]:
        batches, count = batch.micro_batches, batch.count
        if not self.run.data.calculate_per_token_loss:
            return run_passes(self.engine, self.task, batches, count, trains, balance=balance)
        targets = TokenWeights(self.task.count_targets, self.mesh.dp_group)
        batches = targets.watch(batches, count, reads_ahead=trains)
        weights = targets.weights() if trains else None
        results = run_passes(self.engine, self.task, batches, count, trains, weights, balance)
        if weights is None:  # evaluation has counted the targets while it read them
            weights = targets.weights()
        return [(loss * weight, named) for (loss, named), weight in zip(results, weights, strict=True)]
