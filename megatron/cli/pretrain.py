"""`python -m megatron pretrain`, which is `pretrain_gpt.py`."""

from collections.abc import Sequence

import torch.distributed as dist

from megatron.arguments import parse_run
from megatron.initialize import start_ranks
from megatron.parallel import launch


def main(argv: Sequence[str]) -> None:
    run = parse_run(argv, launch.world_size())
    # DeepSpeed takes seconds to import, which a mistyped flag should not wait for.
    from megatron.training.loop import Trainer

    was_running = dist.is_initialized()
    trainer = Trainer(run, start_ranks(run.parallel))
    trainer.fit()
    trainer.engine.close()
    if not was_running:
        # Not after a failure: the other ranks must find this one gone, not wait for it.
        dist.barrier()
        dist.destroy_process_group()
