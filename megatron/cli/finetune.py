"""Fine-tune a model on conversations."""

import argparse
from collections.abc import Sequence

from megatron.cli.startup import importing, world_size
from megatron.config import finetune
from megatron.config.flags import FLAGS
from megatron.config.flags.parser import describe_only

_HELP = {
    "load": "The model: a folder in any format, or a name on the hub. A run of this command on the same data resumes",
    "data_path": "Conversations: JSON Lines, a JSON list or Parquet; files, folders or patterns",
    "valid_data_path": "Conversations to evaluate on",
    "split": "Shares of --data-path for training, validation and test (default: all for training)",
    "save": "Folder for the checkpoints",
    "seq_length": f"Tokens in a packed row (default: {finetune.ROW_LENGTH}, on a CPU {finetune.CPU_ROW_LENGTH}, "
    "or the longest conversation)",
    "global_batch_size": f"Conversations, or pairs, in a step (default: {finetune.DEFAULTS['global_batch_size']})",
    "micro_batch_size": "Rows that a rank computes at once (default: 1)",
    "train_iters": "The run's length in steps",
    "lr": "Peak learning rate (default: 2e-5, with LoRA 2e-4; for DPO 1e-6, with LoRA 1e-5)",
    "finetune": "Begin a new run from the weights of --load, even if that run could be resumed",
}


def _describe(parser: argparse.ArgumentParser) -> None:
    parser.prog, parser.description = "python -m megatron finetune", __doc__
    parser.epilog = "It takes the flags of pretrain too, such as those for the layout, the precision and the schedule."
    describe_only(parser, _HELP | {name: None for name in FLAGS if name.startswith("lora_")})
    finetune.add_flags(parser)


def main(argv: Sequence[str]) -> None:
    args = finetune.parse_finetune_args(argv, world_size(), _describe)
    with importing():
        import torch._dynamo  # noqa: F401  # the first optimizer would import it, with the collector running

        from megatron.cli.work.finetune import run_finetune
    run_finetune(args)
