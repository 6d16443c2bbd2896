"""A few steps of the training loop on random tokens, on ranks that this process starts."""

import json
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from megatron.checkpointing.folders import iteration_folder
from megatron.checkpointing.native import NativeCheckpoint
from megatron.config.finetune import FinetuneRun
from megatron.config.run import ParallelConfig, RunConfig, TokenizerConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.errors import UsageError
from megatron.parallel import Mesh, placement
from megatron.training.balance import MOE_LOSS
from megatron.training.logs import StepReport
from megatron.training.starting_point import find_checkpoint
from megatron.training.task import Task
from megatron.training.timers import Timers
from megatron.verification.conversations import random_chat_task

MakeTask = Callable[[RunConfig, Tokenizer, Timers], Task]
AddHooks = Callable[[nn.Module], None]


@dataclass(frozen=True)
class Trial:
    run: RunConfig
    losses: list[float]
    balance_losses: list[float]  # empty without experts
    grad_norms: list[float]
    first: NativeCheckpoint  # after one step
    last: NativeCheckpoint


@dataclass(frozen=True)
class _RandomTexts:
    samples: int
    length: int
    eod: int

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """Random tokens, among which end-of-document tokens make about three documents."""
        generator = np.random.default_rng(index)
        tokens = generator.integers(self.eod, size=self.length)
        ends_document = generator.random(self.length) < min(0.25, 2 / self.length)
        return {"text": np.where(ends_document, self.eod, tokens)}


class RandomTask(Task):
    def datasets(self, samples: tuple[int, int, int]) -> tuple[_RandomTexts, None, None]:
        return _RandomTexts(samples[0], self.run.data.seq_length + 1, self.tokenizer.eod), None, None


def random_task(run: RunConfig) -> MakeTask:
    """For the run's objective."""
    return cast(MakeTask, random_chat_task) if isinstance(run, FinetuneRun) else RandomTask


def describe_devices(ranks: int) -> str:
    gpus = torch.cuda.device_count()
    if not gpus:
        return "the CPU"
    if gpus >= ranks:
        return "GPUs"
    return f"{gpus} GPU{'s' if gpus > 1 else ''} that the {ranks} ranks share over gloo"


def run_trial(
    run: RunConfig, folder: Path, make_task: MakeTask | None = None, add_hooks: AddHooks | None = None
) -> Trial:
    """`run.model.vocab_size` must be set, and `folder` must not exist yet. `add_hooks` gets each stage's model."""
    folder.mkdir()
    saved = folder / "saved"
    run = replace(
        run,
        tokenizer=TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=(run.model.vocab_size or 0) - 1),
        checkpoint=replace(run.checkpoint, save=str(saved)),
    )
    _run_ranks(run, folder, make_task or random_task(run), add_hooks)
    steps = json.loads((folder / "steps.json").read_text())
    return Trial(
        run=run,
        losses=[step["loss"] for step in steps],
        balance_losses=[step[MOE_LOSS] for step in steps if run.model.has_experts],
        grad_norms=[step["grad_norm"] for step in steps],
        first=NativeCheckpoint(iteration_folder(saved, 1)),
        last=NativeCheckpoint(iteration_folder(saved, len(steps))),
    )


def _run_ranks(run: RunConfig, folder: Path, make_task: MakeTask, add_hooks: AddHooks | None) -> None:
    gpus = torch.cuda.device_count()
    # A fork server imports once for all ranks, but DeepSpeed looks for GPUs as it is imported.
    # Each rank's optimizer would import torch's compiler.
    multiprocessing.set_forkserver_preload(["megatron.training.loop", "torch._dynamo"])
    start_method = "spawn" if gpus else "forkserver"
    try:
        torch.multiprocessing.start_processes(
            _rank, (run, folder, make_task, gpus, add_hooks), run.parallel.world_size, start_method=start_method
        )
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
        refusals = [path.read_text() for path in folder.glob("refusal-*")]
        if refusals:
            raise UsageError(refusals[0]) from None
        may_lack_memory = getattr(error, "signal_name", None) == "SIGKILL" or "out of memory" in str(error)
        hint = "; if memory ran out, add --shrink" if may_lack_memory else ""
        raise UsageError(f"a rank failed: {str(error).strip()}{hint}") from None


def _rank(
    rank: int, run: RunConfig, folder: Path, make_task: MakeTask, gpus: int, add_hooks: AddHooks | None = None
) -> None:
    """The whole of one rank's process. It leaves its result, or its UsageError, in a file for the parent."""
    _join_process_group(rank, run.parallel, folder, gpus)
    try:
        steps = _train(run, make_task, add_hooks)
    except UsageError as error:
        (folder / f"refusal-{rank}").write_text(str(error))
        raise
    if rank == run.parallel.world_size - 1:
        (folder / "steps.json").write_text(json.dumps(steps))
    dist.barrier()
    dist.destroy_process_group()


def _join_process_group(rank: int, parallel: ParallelConfig, folder: Path, gpus: int) -> None:
    ranks = parallel.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    if not gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the training log would bury the comparison
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    from deepspeed.accelerator import get_accelerator  # it reads the variables above

    backend = "nccl" if gpus >= ranks else "gloo"
    if backend == "gloo":
        # With more ranks than cores, gloo's poller would preempt the thread that it is waiting for.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if gpus:
        placement.choose_gpu()
    else:
        get_accelerator().is_fp16_supported = lambda: True  # it refuses processors on which fp16 is merely slow
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)


def _train(run: RunConfig, make_task: MakeTask, add_hooks: AddHooks | None) -> list[dict[str, float]]:
    """Saves a checkpoint after the first step and after the last, and returns each step's losses and gradient norm."""
    from megatron.training.loop import Trainer  # it imports DeepSpeed

    mesh = Mesh.for_run(run.parallel)
    task = make_task(run, build_tokenizer(run.tokenizer), Timers(0, "max", mesh.world))
    trainer = Trainer(run, mesh, find_checkpoint(run.checkpoint, only_evaluates=False), task)
    if add_hooks:
        for stage in trainer.stages:
            add_hooks(stage)
    steps = []

    def record(report: StepReport) -> None:
        steps.append({"loss": report.loss, "grad_norm": report.grad_norm, **report.statistics})
        if report.iteration == 1 and trainer.schedule.train_iters > 1:  # the last step is saved anyway
            trainer.saver.save(trainer.progress, trainer.schedule, trainer.engine)

    trainer.fit(on_step=record)
    return steps
