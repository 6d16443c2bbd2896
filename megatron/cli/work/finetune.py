"""Opens the model, reads the conversations, and gives the training loop its task."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from megatron.checkpointing import hf_files
from megatron.checkpointing.chat_files import with_chat_template
from megatron.checkpointing.native import NativeCheckpoint
from megatron.checkpointing.source import Source
from megatron.cli.work.pretrain import pretrain
from megatron.config import ModelConfig, adoption, arguments, finetune
from megatron.config.finetune import FinetuneConfig
from megatron.config.longer_context import ROTARY_FIELDS
from megatron.data import chats
from megatron.data.gpt_dataset import SPLITS
from megatron.errors import UsageError, is_first_local_rank
from megatron.training.finetuning.splits import Split, Splits, read_splits
from megatron.training.finetuning.tasks import TASKS
from megatron.training.schedule import Schedule
from megatron.training.starting_point import find_checkpoint


def run_finetune(args: argparse.Namespace) -> None:
    options = finetune.finetune_config(args)
    checkpoint = find_checkpoint(replace(arguments.checkpoint_config(args), finetune=True), only_evaluates=False)
    assert checkpoint is not None
    tokenizer = chats.chat_tokenizer(adoption.chosen_tokenizer(args, checkpoint.tokenizer), options.chat_template)
    own_length = checkpoint.config.max_position_embeddings
    train, *held_out = splits = _read_data(args, options, tokenizer, args.seq_length or own_length)
    if options.preview:
        return
    if train is None and not args.skip_train:
        raise UsageError(f"--split {args.split!r} leaves no conversation to train on; raise its first weight")

    longest = max((int(split.records.lengths.max()) for split in splits if split), default=0)
    args.seq_length = _row_length(args, checkpoint.config, longest)
    args.finetune = args.finetune or not _resumes(args, options, checkpoint, train)
    checkpoint.notes.extend(adoption.adopt(args, checkpoint.config, checkpoint.tokenizer))
    iteration, consumed = 0, 0
    if isinstance(checkpoint, NativeCheckpoint) and not args.finetune:
        iteration, consumed = checkpoint.iteration, checkpoint.manifest["training"]["consumed_samples"]
        checkpoint.notes.extend(finetune.adopt_kept_flags(args, checkpoint.manifest["objective"].get("flags", {})))
        options = finetune.finetune_config(args)
    elif options.objective == "dpo":
        finetune.turn_dropout_off(args)
    finetune.fill_defaults(args, max(len(split or ()) for split in held_out))
    epoch_samples = finetune.fill_length(args, len(train or ()), iteration, consumed)
    run = finetune.finetune_run(args, options, epoch_samples)
    if isinstance(checkpoint, NativeCheckpoint) and not args.skip_train:
        _check_start(args, run, checkpoint, train)
    checkpoint.notes.extend(_describe(run, checkpoint))
    files = with_chat_template(hf_files.for_run(checkpoint, run.tokenizer), tokenizer) if args.save else {}
    pretrain(run, checkpoint, lambda tokenizer, timers: TASKS[options.objective](run, tokenizer, timers, splits, files))


def _read_data(
    args: argparse.Namespace, options: FinetuneConfig, tokenizer: PreTrainedTokenizerBase, longest: int | None
) -> Splits:
    """Before the ranks connect, so that none runs into a timeout while another tokenizes."""
    say = partial(print, flush=True) if os.environ.get("RANK", "0") == "0" else lambda text: None

    if args.seq_length is None and longest:
        say(f"> without --seq-length, a conversation may have up to the model's own {longest} tokens")

    def load(paths: Sequence[str]) -> chats.Chats:
        records = chats.load_chats(
            paths,
            tokenizer,
            pairs=options.objective == "dpo",
            longest=longest,
            too_long=options.long_conversations,
            cache_folder=args.data_cache_path,
            shows_progress=is_first_local_rank(),
        )
        for note in records.notes:
            say(f"> {note}")
        if options.preview:
            say(chats.preview(records, tokenizer, options.preview))
        return records

    paths = {"all": args.data_path, **{name: getattr(args, f"{name}_data_path") for name in SPLITS}}
    return read_splits(paths, args.split if "split" in args.given else None, args.seed, load)


def _row_length(args: argparse.Namespace, model: ModelConfig, longest: int) -> int:
    """Positions start again in each conversation, so it is `longest` that a model needs them for, and not a row."""
    own_length = model.max_position_embeddings
    if own_length and longest > own_length and model.learned_positions:
        raise UsageError(
            f"a conversation has {longest} tokens, but the model has positions for only {own_length}; "
            f"use --seq-length {own_length} with --long-conversations truncate or drop"
        )
    row = args.seq_length or max(longest, finetune.ROW_LENGTH if torch.cuda.is_available() else finetune.CPU_ROW_LENGTH)
    changes_positions = args.seq_length and args.given & {*ROTARY_FIELDS, "max_position_embeddings"}
    if own_length and longest <= own_length and not changes_positions:
        return min(row, own_length)
    return row


def _saves_where_it_loads(args: argparse.Namespace) -> bool:
    return bool(args.save) and Path(args.save).resolve() == Path(args.load).resolve()


def _has_same_data(checkpoint: NativeCheckpoint, train: Split | None) -> bool:
    return train is None or train.records.fingerprint in checkpoint.manifest["training"]["corpora"].values()


def _resumes(args: argparse.Namespace, options: FinetuneConfig, checkpoint: Source, train: Split | None) -> bool:
    """A run goes on in its own folder, or elsewhere with the same objective and data. Anything else begins anew."""
    if not isinstance(checkpoint, NativeCheckpoint):
        return False
    objective = checkpoint.manifest.get("objective", {}).get("name")
    if objective and _saves_where_it_loads(args):
        if objective != options.objective:
            raise UsageError(
                f"{args.load} is a run with --objective {objective}; give that to resume it, or --save to another "
                "folder to begin a new run from its weights"
            )
        return True
    return objective == options.objective and _has_same_data(checkpoint, train)


def _check_start(
    args: argparse.Namespace, run: finetune.FinetuneRun, checkpoint: NativeCheckpoint, train: Split | None
) -> None:
    """A new run must not take the folder of the old one, and a resumed one must have steps left."""
    if args.finetune:
        if checkpoint.iteration and _saves_where_it_loads(args):
            raise UsageError(f"this begins a new run from the weights of {args.load}; --save it to another folder")
        return
    steps = Schedule(run.schedule, run.data.seq_length, run.parallel.data_parallel_size).train_iters
    if checkpoint.iteration < steps:
        return
    ended = (
        f"the run in {args.load} has reached its end, at step {checkpoint.iteration}; to train on, give it more "
        "--epochs or steps, or begin a new run from its weights with --finetune and another --save folder"
    )
    if not (_saves_where_it_loads(args) and _has_same_data(checkpoint, train)):
        raise UsageError(ended)
    checkpoint.notes.append(ended)  # a job that is merely started again has not failed


def _describe(run: finetune.FinetuneRun, checkpoint: Source) -> list[str]:
    if run.loop.skip_train:
        return []
    schedule, unit = run.schedule, "pairs" if run.finetuning.objective == "dpo" else "conversations"
    notes = [
        f"each step takes {schedule.global_batch_size} {unit}, packed into rows of up to {run.data.seq_length} tokens; "
        f"the learning rate is {schedule.lr:g}"
    ]
    if not run.checkpoint.finetune:
        notes.append(f"resuming the run in {checkpoint.folder.parent}; --finetune would begin anew from its weights")
    elif isinstance(checkpoint, NativeCheckpoint) and "objective" in checkpoint.manifest:
        notes.append(f"beginning a new run from the weights of {checkpoint.folder.parent}, and not resuming that one")
    if not run.checkpoint.save:
        notes.append("warning: without --save FOLDER the result is not kept")
    return notes
