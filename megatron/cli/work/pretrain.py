"""Starts the ranks, trains, and stops them."""

import torch.distributed as dist

from megatron.checkpointing.source import Source
from megatron.config.run import RunConfig
from megatron.parallel import Mesh
from megatron.training.loop import Trainer
from megatron.training.saving import destination_locked


def pretrain(run: RunConfig, checkpoint: Source | None) -> None:
    was_running = dist.is_initialized()
    mesh = Mesh.for_run(run.parallel)
    with destination_locked(run, mesh):
        trainer = Trainer(run, mesh, checkpoint)
        trainer.fit()
    trainer.engine.close()
    if not was_running:
        # Not after a failure: the other ranks must find this one gone, not wait for it.
        dist.barrier()
        dist.destroy_process_group()
