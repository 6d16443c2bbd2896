"""Starts the ranks, trains, and stops them."""

from collections.abc import Callable

import torch.distributed as dist

from megatron.checkpointing.source import Source
from megatron.config.run import RunConfig
from megatron.data.tokenizer import Tokenizer, build_tokenizer
from megatron.parallel import Mesh
from megatron.planning.warning import pointing_to_plan, warn_if_too_large
from megatron.training.loop import Trainer, run_timers
from megatron.training.memory import share_one_heap
from megatron.training.saving import destination_locked
from megatron.training.task import Task
from megatron.training.timers import Timers


def pretrain(
    run: RunConfig, checkpoint: Source | None, make_task: Callable[[Tokenizer, Timers], Task] | None = None
) -> None:
    was_running = dist.is_initialized()
    share_one_heap()
    mesh = Mesh.for_run(run.parallel)
    with destination_locked(run, mesh), pointing_to_plan(mesh):
        task = make_task(build_tokenizer(run.tokenizer), run_timers(run, mesh)) if make_task else None
        trainer = Trainer(run, mesh, checkpoint, task, warn_if_too_large)
        trainer.fit()
    trainer.engine.close()
    if not was_running:
        # Not after a failure: the other ranks must find this one gone, not wait for it.
        dist.barrier()
        dist.destroy_process_group()
