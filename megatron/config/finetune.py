"""The flags that `finetune` adds to those of pretraining, its defaults, and its run."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from glob import has_magic
from pathlib import Path
from typing import Annotated, Any

from megatron.config import arguments
from megatron.config.flags import FLAGS
from megatron.config.rules import Config, Positive, flag, one_of
from megatron.config.run import DEFAULT_TOKENIZER, RunConfig, ScheduleConfig
from megatron.config.text_files import holds_records
from megatron.errors import UsageError

OBJECTIVES = ("sft", "dpo")
DEFAULTS = {"micro_batch_size": 1, "global_batch_size": 8, "tokenizer_type": DEFAULT_TOKENIZER}
ROW_LENGTH = 2048  # without --seq-length, unless a conversation is longer
CPU_ROW_LENGTH = 1024  # a CPU's products gain nothing from longer rows, which only cost memory
# By the objective, and whether LoRA is on.
_LEARNING_RATES = {("sft", False): 2e-5, ("sft", True): 2e-4, ("dpo", False): 1e-6, ("dpo", True): 1e-5}
_LENGTHS = ("epochs", "train_iters", "train_samples")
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
        return min(self.global_batch_size, self.epoch_samples - consumed_samples)

    def _check_batches(self, data_parallel_size: int) -> None:
        """Nothing needs to divide."""


@dataclass(frozen=True, kw_only=True)
class FinetuneRun(RunConfig):
    finetuning: FinetuneConfig

    def kept_flags(self) -> dict[str, Any]:
        """Those whose defaults must not take their place when the run resumes."""
        schedule = self.schedule
        flags: dict[str, Any] = {"lr": schedule.lr, "global_batch_size": schedule.global_batch_size}
        if isinstance(schedule, PackedScheduleConfig) and schedule.epoch_samples:
            flags["epochs"] = self.finetuning.epochs
        elif schedule.train_iters:
            flags["train_iters"] = schedule.train_iters
        else:
            flags["train_samples"] = schedule.train_samples
        if self.finetuning.objective == "dpo":
            flags["dpo_beta"] = self.finetuning.dpo_beta
        return flags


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
    has_own_flag = any(getattr(args, field.name) is not None for field in fields(FinetuneConfig))
    return has_own_flag or any(map(_names_records, paths))


def _names_records(name: str) -> bool:
    """The file need not be on this machine."""
    is_file = Path(name).exists() or has_magic(name) or holds_records(Path(name))
    return is_file and not Path(f"{name}.idx").exists()


def finetune_config(args: argparse.Namespace) -> FinetuneConfig:
    """It also refuses the flags of pretraining that mean nothing here."""
    if refused := sorted(args.given & _REFUSED.keys()):
        raise UsageError(
            "\n".join(f"finetune does not take {FLAGS[name].names[0]}: {_REFUSED[name]}" for name in refused)
        )
    if args.deepspeed_curriculum:
        raise UsageError(
            "finetune does not take curriculum_learning, which would cut the replies off the conversations; "
            'set "enabled": false in it'
        )
    config = arguments.section(FinetuneConfig, args)
    if args.dpo_beta is not None and config.objective != "dpo":
        raise UsageError("--dpo-beta needs --objective dpo; add that, or remove it")
    lengths = [flag(name) for name in _LENGTHS if getattr(args, name) is not None]
    if len(lengths) > 1:
        raise UsageError(f"{' and '.join(lengths)} each set the run's length; keep one")
    for name in ("rampup_batch_size", "lr_warmup_samples", "lr_decay_samples"):
        if getattr(args, name) and args.train_samples is None:
            raise UsageError(f"{flag(name)} needs the run's length in conversations; give --train-samples")
    return config


def adopt_kept_flags(args: argparse.Namespace, kept: Mapping[str, Any]) -> list[str]:
    """Fills those of a run's `kept_flags` that were left out on resuming it, and returns a line that says so."""
    typed = args.given | {name for name in ("dpo_beta", *_LENGTHS) if getattr(args, name) is not None}
    if typed.intersection(_LENGTHS):
        typed.update(_LENGTHS)
    if args.global_batch_size != DEFAULTS["global_batch_size"]:  # a DeepSpeed JSON has implied it
        typed.add("global_batch_size")
    taken = {name: value for name, value in kept.items() if name not in typed}
    vars(args).update(taken)
    spelled = " ".join(f"{flag(name)} {value}" for name, value in taken.items())
    return [f"taken from the run: {spelled}"] if taken else []


def turn_dropout_off(args: argparse.Namespace) -> None:
    """Unless it is typed. DPO's reference is scored without it."""
    for name in {"attention_dropout", "hidden_dropout", "lora_dropout"} - args.given:
        setattr(args, name, 0.0)
    args.embedding_dropout = None


def fill_defaults(args: argparse.Namespace, held_out_records: int) -> None:
    """Those that depend on the data or on the checkpoint's model."""
    config, batch = finetune_config(args), args.global_batch_size
    if args.lr is None:
        args.lr = _LEARNING_RATES[config.objective, bool(args.lora_rank)]
    if "log_interval" not in args.given:
        args.log_interval = 1
    if "eval_iters" not in args.given:
        # A run that is to evaluate, and has nothing to do it on, then says so.
        wants_evaluation = args.skip_train or bool(args.given & {"split", "eval_interval"})
        args.eval_iters = max(math.ceil(held_out_records / batch), int(wants_evaluation))
    if "split" not in args.given:
        args.split = "100"


def fill_length(args: argparse.Namespace, training_records: int, iteration: int, consumed: int) -> int | None:
    """Turns --epochs into steps, for a run that has come so far. It returns the number of samples in the epochs."""
    if args.train_iters is not None or args.train_samples is not None:
        return None
    samples, batch = max(1, round(finetune_config(args).epochs * training_records)), args.global_batch_size
    args.train_iters = iteration + math.ceil(max(0, samples - consumed) / batch)
    # Earlier steps may have had another size. The decay is measured in samples, so it must not follow their number.
    full_steps = math.ceil(samples / batch)
    if args.train_iters != full_steps and args.lr_decay_iters is None:
        args.lr_decay_iters = full_steps
    return samples


def finetune_run(args: argparse.Namespace, finetuning: FinetuneConfig, epoch_samples: int | None = None) -> FinetuneRun:
    sections = arguments.sections_from_args(args)
    sections["schedule"] = arguments.section(PackedScheduleConfig, args, epoch_samples=epoch_samples)
    # The tasks weigh their micro-batches themselves.
    sections["data"] = replace(sections["data"], calculate_per_token_loss=False)
    return FinetuneRun(**sections, finetuning=finetuning)
