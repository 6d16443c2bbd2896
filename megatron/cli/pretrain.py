"""`python -m megatron pretrain`, which is `pretrain_gpt.py`."""

from collections.abc import Sequence

from megatron.cli.startup import importing, world_size
from megatron.config import adoption, arguments


def main(argv: Sequence[str]) -> None:
    args = arguments.parse_pretrain_args(argv, world_size())
    options = arguments.checkpoint_config(args)
    checkpoint = None
    if options.load:
        with importing():
            from megatron.training.starting_point import find_checkpoint

            checkpoint = find_checkpoint(options, args.skip_train)
    if checkpoint:
        checkpoint.notes.extend(adoption.adopt(args, checkpoint.config, checkpoint.tokenizer))
    run = arguments.run_config_from_args(args)
    with importing():
        import torch._dynamo  # noqa: F401  # the first optimizer would import it, with the collector running

        from megatron.cli.work.pretrain import pretrain
    pretrain(run, checkpoint)
