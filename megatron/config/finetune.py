"""The flags that `finetune` adds to those of pretraining, its defaults, and its run."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated

from megatron.config import arguments
from megatron.config.flags import FLAGS
from megatron.config.rules import Config, Positive, flag, one_of
from megatron.config.run import DEFAULT_TOKENIZER, RunConfig, ScheduleConfig
from megatron.errors import UsageError

OBJECTIVES = ("sft", "dpo")
DEFAULTS = {"micro_batch_size": 1, "global_batch_size": 8, "tokenizer_type": DEFAULT_TOKENIZER}
ROW_LENGTH = 2048  # without --seq-length, unless a conversation is longer
CPU_ROW_LENGTH = 1024  # a CPU's products gain nothing from longer rows, which only cost memory
# By the objective, and whether LoRA is on.
_LEARNING_RATES = {("sft", False): 2e-5, ("sft", True): 2e-4, ("dpo", False): 1e-6, ("dpo", True): 1e-5}
_IN_TOKENS = "a step is a number of conversations; count in iterations or samples"
_ONE_ORDER = "the conversations are always shuffled anew in each epoch; remove it"
_REFUSED = {
    "train_tokens": _IN_TOKENS,
    "lr_decay_tokens": _IN_TOKENS,
    "lr_warmup_tokens": _IN_TOKENS,
    "dataloader_type": _ONE_ORDER,
    "data_sharding": _ONE_ORDER,
    "eod_mask_loss": "the targets are the replies and the tokens that close them; remove it",
}


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(Config):
    objective: Annotated[str, one_of(*OBJECTIVES)] = "sft"
    dpo_beta: Positive[float] = 0.1
    epochs: Positive[float] = 1.0
    chat_template: str | None = None
    long_conversations: Annotated[str, one_of("refuse", "truncate", "drop")] = "refuse"
    preview: Positive[int | None] = None


@dataclass(frozen=True, kw_only=True)
class PackedScheduleConfig(ScheduleConfig):
    """A sample is a conversation. Packing lets any number of them make a batch on any number of ranks."""

    epoch_samples: int | None = None  # with --epochs, the last batch ends with the last of these

    def largest_batch(self, consumed_samples: int) -> int:
        if self.epoch_samples is None:
            return self.global_batch_size
        # A run that has been given a larger batch has more iterations left than its epochs can fill.
        left = self.epoch_samples - consumed_samples
        return min(self.global_batch_size, left) if left > 0 else self.global_batch_size

    def _check_batches(self, data_parallel_size: int) -> None:
        """Nothing needs to divide."""


@dataclass(frozen=True, kw_only=True)
class FinetuneRun(RunConfig):
    finetuning: FinetuneConfig


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is typed."""
    add = parser.add_argument_group("Fine-tuning").add_argument
    add(
        "--objective",
        choices=OBJECTIVES,
        help="Imitate the replies, or prefer the chosen to the rejected (default: sft)",
    )
    add(
        "--dpo-beta",
        type=float,
        metavar="FLOAT",
        help=f"How closely DPO keeps to the reference (default: {FinetuneConfig.dpo_beta})",
    )
    add("--epochs", type=float, metavar="FLOAT", help="Passes over the data, in place of --train-iters (default: 1)")
    add("--chat-template", metavar="SOURCE", help="A Jinja file, or another model, whose chat template to use")
    add(
        "--long-conversations",
        choices=("refuse", "truncate", "drop"),
        help="What to do with those longer than --seq-length (default: refuse)",
    )
    add("--preview", type=int, metavar="N", help="Show what is trained on in the first N conversations, and stop")


def parse_finetune_args(
    argv: Sequence[str], world_size: int, describe: arguments.ExtraArgsProvider
) -> argparse.Namespace:
    args = arguments.parse_args(argv, world_size, extra_args_provider=describe, args_defaults=DEFAULTS)
    finetune_config(args)
    if not args.load:
        raise UsageError("finetune needs a model to start from; give --load with a folder or a name on the hub")
    if not (args.data_path or args.train_data_path or args.skip_train):
        raise UsageError("there is no training data; give --data-path with a file of conversations")
    return args


def is_asked_for(args: argparse.Namespace) -> bool:
    """Whether these are the flags of `finetune`: one of its own, or data that is a file and not a dataset's prefix."""
    paths = args.data_path or args.train_data_path or ()
    has_records = any(Path(path).exists() and not Path(f"{path}.idx").exists() for path in paths)
    return has_records or any(getattr(args, field.name) is not None for field in fields(FinetuneConfig))


def finetune_config(args: argparse.Namespace) -> FinetuneConfig:
    """It also refuses the flags of pretraining that mean nothing here."""
    if refused := sorted(args.given & _REFUSED.keys()):
        raise UsageError(
            "\n".join(f"finetune does not take {FLAGS[name].names[0]}: {_REFUSED[name]}" for name in refused)
        )
    config = arguments.section(FinetuneConfig, args)
    if args.dpo_beta is not None and config.objective != "dpo":
        raise UsageError("--dpo-beta needs --objective dpo; add that, or remove it")
    lengths = [flag(name) for name in ("epochs", "train_iters", "train_samples") if getattr(args, name) is not None]
    if len(lengths) > 1:
        raise UsageError(f"{' and '.join(lengths)} each set the run's length; keep one")
    if args.rampup_batch_size and args.train_samples is None:
        raise UsageError("--rampup-batch-size needs the run's length in conversations; give --train-samples")
    return config


def fill_defaults(args: argparse.Namespace, training_records: int, held_out_records: int) -> int | None:
    """Those that depend on the data or on the checkpoint's model. It returns the number of samples in the epochs."""
    config, batch = finetune_config(args), args.global_batch_size
    if args.lr is None:
        args.lr = _LEARNING_RATES[config.objective, bool(args.lora_rank)]
    if "log_interval" not in args.given:
        args.log_interval = 1
    if "eval_iters" not in args.given:
        args.eval_iters = max(math.ceil(held_out_records / batch), int(args.skip_train))
    # The reference is scored without dropout. A run that resumes keeps the rates that it began with.
    if config.objective == "dpo" and args.finetune:
        for name in {"attention_dropout", "hidden_dropout", "lora_dropout"} - args.given:
            setattr(args, name, 0.0)
        args.embedding_dropout = None
    if args.train_iters is not None or args.train_samples is not None:
        return None
    samples = max(1, round(config.epochs * training_records))
    args.train_iters = math.ceil(samples / batch)
    return samples


def finetune_run(args: argparse.Namespace, finetuning: FinetuneConfig, epoch_samples: int | None = None) -> FinetuneRun:
    sections = arguments.sections_from_args(args)
    sections["schedule"] = arguments.section(PackedScheduleConfig, args, epoch_samples=epoch_samples)
    # The tasks weigh their micro-batches themselves.
    sections["data"] = replace(sections["data"], calculate_per_token_loss=False)
    return FinetuneRun(**sections, finetuning=finetuning)
