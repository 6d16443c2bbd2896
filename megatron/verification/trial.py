"""A few steps of the training loop on random tokens, on ranks that this process starts."""

import json
import multiprocessing
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from megatron.checkpointing.folders import iteration_folder
from megatron.checkpointing.native import NativeCheckpoint
from megatron.config.run import RunConfig, TokenizerConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.errors import UsageError
from megatron.parallel import Mesh, placement
from megatron.training.starting_point import find_checkpoint
from megatron.training.task import Task
from megatron.training.timers import Timers

MakeTask = Callable[[RunConfig, Tokenizer, Timers], Task]


@dataclass(frozen=True)
class Trial:
    run: RunConfig
    losses: list[float]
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
        """About three documents."""
        generator = np.random.default_rng(index)
        words = generator.integers(self.eod, size=self.length)
        return {"text": np.where(generator.random(self.length) < min(0.25, 2 / self.length), self.eod, words)}


class RandomTask(Task):
    def datasets(self, samples: tuple[int, int, int]) -> Sequence[Any]:
        return _RandomTexts(samples[0], self.run.data.seq_length + 1, self.tokenizer.eod), None, None


def describe_devices(ranks: int) -> str:
    gpus = torch.cuda.device_count()
    if not gpus:
        return "the CPU"
    if gpus >= ranks:
        return "GPUs"
    return f"{gpus} GPU{'s' if gpus > 1 else ''} that the {ranks} ranks share over gloo"


def run_trial(run: RunConfig, folder: Path, task: MakeTask | None = None) -> Trial:
    """`run.model` has its vocabulary, and `folder` does not exist."""
    folder.mkdir()
    run = replace(
        run,
        tokenizer=TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=(run.model.vocab_size or 0) - 1),
        checkpoint=replace(run.checkpoint, save=str(folder / "saved")),
    )
    # A fork server imports once for all ranks, but DeepSpeed looks for GPUs as it is imported.
    multiprocessing.set_forkserver_preload(["megatron.training.loop"])
    gpus = torch.cuda.device_count()
    arguments, method = (run, folder, task or RandomTask, gpus), "spawn" if gpus else "forkserver"
    try:
        torch.multiprocessing.start_processes(_rank, arguments, run.parallel.world_size, start_method=method)
    except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
        refusals = [path.read_text() for path in folder.glob("refusal-*")]
        may_lack_memory = getattr(error, "signal_name", None) == "SIGKILL" or "out of memory" in str(error)
        hint = "; if memory ran out, add --shrink" if may_lack_memory else ""
        raise UsageError(refusals[0] if refusals else f"a rank failed: {str(error).strip()}{hint}") from None
    losses, norms = map(list, zip(*json.loads((folder / "steps.json").read_text()), strict=True))
    first, last = (NativeCheckpoint(iteration_folder(folder / "saved", step)) for step in (1, len(losses)))
    return Trial(run, losses, norms, first, last)


def _rank(rank: int, run: RunConfig, folder: Path, task: MakeTask, gpus: int) -> None:
    ranks = run.parallel.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    if not gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    from deepspeed.accelerator import get_accelerator

    from megatron.training.loop import Trainer

    backend = "nccl" if gpus >= ranks else "gloo"
    if backend == "gloo":
        # With more ranks than cores, gloo's poller would preempt the thread that it is waiting for.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if gpus:
        placement.choose_gpu()
    else:
        get_accelerator().is_fp16_supported = lambda: True  # it refuses processors on which fp16 is merely slow
    timeout = timedelta(minutes=run.parallel.distributed_timeout_minutes)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    try:
        mesh, steps = Mesh.for_run(run.parallel), []
        own = task(run, build_tokenizer(run.tokenizer), Timers(0, "max", mesh.world))
        trainer = Trainer(run, mesh, find_checkpoint(run.checkpoint, False), own)

        def record(report: Any) -> None:
            steps.append((report.loss, report.grad_norm))
            if report.iteration == 1 and trainer.schedule.train_iters > 1:  # the last step is saved anyway
                trainer.saver.save(trainer.progress, trainer.schedule, trainer.engine)

        trainer.fit(on_step=record)
    except UsageError as error:
        (folder / f"refusal-{rank}").write_text(str(error))
        raise
    if rank == ranks - 1:
        (folder / "steps.json").write_text(json.dumps(steps))
    dist.barrier()
    dist.destroy_process_group()
