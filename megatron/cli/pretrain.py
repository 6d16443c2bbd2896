"""`python -m megatron pretrain`, which is `pretrain_gpt.py`."""

from collections.abc import Sequence

import torch.distributed as dist

from megatron.config import arguments
from megatron.parallel import Mesh, launch
from megatron.training.starting_point import find_checkpoint


def main(argv: Sequence[str]) -> None:
    args = arguments.parse_pretrain_args(argv, launch.world_size())
    checkpoint = find_checkpoint(arguments.checkpoint_config(args), args.skip_train)
    if checkpoint:
        checkpoint.notes.append(arguments.adopt(args, checkpoint.config, checkpoint.tokenizer))
    run = arguments.run_config_from_args(args)
    # DeepSpeed takes seconds to import, which a mistyped flag should not wait for.
    from megatron.training.loop import Trainer
    from megatron.training.saving import destination_locked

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
