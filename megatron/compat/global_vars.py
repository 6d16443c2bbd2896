"""What a script's `get_` functions return."""

import atexit
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpointing.source import Source
from megatron.data.tokenizer import Tokenizer
from megatron.errors import UsageError
from megatron.training.timers import Timers

if TYPE_CHECKING:
    from megatron.training.loop import Trainer


@dataclass
class Globals:
    args: Namespace
    timers: Timers
    tokenizer: Tokenizer | None
    checkpoint: Source | None  # what --load names
    trainer: "Trainer | None" = None  # once `pretrain` runs
    hf_files: Mapping[str, bytes] | None = None  # read once, since --keep-checkpoints may remove their folder
    destinations: set[Path] = field(default_factory=set)  # the folders that `save_checkpoint` has checked and locked
    locks: ExitStack = field(default_factory=ExitStack)


_globals: Globals | None = None


def set_globals(values: Globals) -> None:
    global _globals
    release_locks()
    _globals = values


@atexit.register
def release_locks() -> None:
    if _globals is not None:
        _globals.locks.close()
        _globals.destinations.clear()


def get_globals() -> Globals:
    if _globals is None:
        raise UsageError("the command line has not been read yet; call initialize_megatron or pretrain first")
    return _globals


def get_args() -> Namespace:
    return get_globals().args


def get_timers() -> Timers:
    return get_globals().timers


def get_tokenizer() -> Tokenizer:
    if (tokenizer := get_globals().tokenizer) is None:
        raise UsageError("there is no tokenizer; give --tokenizer-type")
    return tokenizer


def get_tensorboard_writer() -> Any:
    """None except on the last rank of a `pretrain` with --tensorboard-dir."""
    trainer = get_globals().trainer
    return trainer.log.charts.tensorboard if trainer else None


def get_wandb_writer() -> Any:
    """None except on the last rank of a `pretrain` with --wandb-project."""
    trainer = get_globals().trainer
    return trainer.log.charts.wandb if trainer else None


def get_current_global_batch_size() -> int:
    args, trainer = get_args(), get_globals().trainer
    return trainer.schedule.batch_size(args.consumed_train_samples) if trainer else args.global_batch_size


def get_num_microbatches() -> int:
    return get_current_global_batch_size() // (get_args().micro_batch_size * get_args().data_parallel_size)


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    """The number follows from `args.consumed_train_samples`, which the loop keeps."""
    get_args().consumed_train_samples = consumed_samples
