"""What --save writes, and what --load takes from it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megatron.checkpointing import folders, native
from megatron.checkpointing.formats import format_of
from megatron.checkpointing.megads.files import is_save
from megatron.checkpointing.source import MASTER, Source, some
from megatron.config.finetune import FinetuneRun
from megatron.config.run import CheckpointConfig, RunConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.slices import Reader
from megatron.training.engine import Engine
from megatron.training.new_words import with_new_words
from megatron.training.schedule import Schedule


@dataclass
class Progress:
    dropout_seed: int  # with the iteration, this is all of a run's random state
    iteration: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    consumed_valid_samples: int = 0
    shuffled_for: list[int] | None = None  # the micro-batch size and data-parallel ranks that `cyclic` began with
    corpora: dict[str, str] = field(default_factory=dict)  # the training data's fingerprints, by prefix


def restore_progress(checkpoint: Source | None, run: RunConfig, schedule: Schedule) -> Progress:
    options = run.checkpoint
    if checkpoint is None or options.finetune:
        return Progress(run.loop.seed)
    training = checkpoint.training
    if not training and run.loop.skip_train:
        return Progress(run.loop.seed)
    if not training:
        raise UsageError(f"{checkpoint.folder} holds weights but no run to resume; add --finetune")
    if _wants_optimizer(run):
        optimizer = checkpoint.optimizer_state()
        if not optimizer:
            raise UsageError(f"{checkpoint.folder} has no optimizer state; add --no-load-optim to start it afresh")
        if optimizer["name"] != run.optimizer.optimizer:
            raise UsageError(
                f"{checkpoint.folder} holds the state of {optimizer['name']}, not of "
                f"--optimizer {run.optimizer.optimizer}; add --no-load-optim to start it afresh"
            )
    if options.no_load_lr_state or run.loop.skip_train:
        schedule.begin_at(training["consumed_tokens"])
    else:
        schedule.load_state_dict(saved_schedule(training, schedule.state_dict()))
    seed = run.loop.seed if checkpoint.dropout_seed is None or options.no_load_rng else checkpoint.dropout_seed
    counts = {name: training[name] for name in ("consumed_samples", "consumed_tokens", "consumed_valid_samples")}
    return Progress(seed, checkpoint.iteration, **counts, shuffled_for=training.get("shuffled_for"))


def saved_schedule(training: Mapping[str, Any], by_flags: Mapping[str, Any]) -> Mapping[str, Any]:
    """What Megatron-DeepSpeed has not recorded comes from the flags."""
    saved = training["schedule"]
    if "upstream" not in training:
        return saved
    return saved | {"curves": by_flags["curves"] | saved["curves"]}


def _wants_optimizer(run: RunConfig) -> bool:
    return not (run.checkpoint.finetune or run.checkpoint.no_load_optim or run.loop.skip_train)


def _sample_order(run: RunConfig, schedule: Schedule) -> dict[str, Any]:
    """What decides the order of the training samples, by flag."""
    order = {
        "--seed": run.loop.seed,
        "--data-path": " ".join(run.data.data_path or run.data.train_data_path),
        "--split": run.data.split,
        "--seq-length": run.data.seq_length,
        "--dataloader-type": run.data.dataloader_type,
        "--no-data-sharding": run.data.dataloader_type == "cyclic" and not run.data.data_sharding,
        "--train-samples": schedule.train_samples,
    }
    if isinstance(run, FinetuneRun):  # whose samples are whole conversations, shuffled epoch by epoch
        del order["--seq-length"], order["--train-samples"]
    return order


def data_warnings(checkpoint: Source, run: RunConfig, schedule: Schedule, progress: Progress) -> list[str]:
    """Where a resumed run will read other samples than the saved one would have."""
    training = checkpoint.training
    if not training or run.checkpoint.finetune or run.loop.skip_train:
        return []
    warnings = []
    if changes := _order_changes(training, run, schedule, progress):
        warnings.append(f"warning: the order of the samples may have changed: {'; '.join(changes)}")
    length = training.get("curriculum_length")
    if length and length < run.data.seq_length and not run.schedule.deepspeed_curriculum:
        warnings.append(
            f"warning: a curriculum had cut the saved run's samples to {length} tokens, and this run's have all "
            f"{run.data.seq_length}; to go on with it, give --deepspeed_config with its curriculum_learning"
        )
    return warnings


def _order_changes(training: Mapping[str, Any], run: RunConfig, schedule: Schedule, progress: Progress) -> list[str]:
    """Changing the data in mid-run is allowed, but the run keeps its position, so samples may repeat or be missed."""
    before, now = training["sample_order"], _sample_order(run, schedule)
    changes = []
    for flag, value in now.items():
        if flag in before and before[flag] != value:
            changes.append(f"{flag} was {before[flag]} and is {value}")
    known = training.get("corpora", {})
    rewritten = [prefix for prefix, found in progress.corpora.items() if prefix in known and known[prefix] != found]
    if rewritten:
        changes.append(f"the dataset {some(rewritten)} has been rewritten since the checkpoint")
    if before["--dataloader-type"] == now["--dataloader-type"] == "cyclic" and "shuffled_for" not in training:
        changes.append(
            "--dataloader-type cyclic keeps its order only with the same --micro-batch-size and number of "
            "data-parallel ranks, which this older checkpoint does not record"
        )
    return changes


def verify_tensors(checkpoint: Source, run: RunConfig, ranks: Group) -> None:
    """Before the model is built, so that sizes which a damaged checkpoint claims are never allocated."""
    if _wants_optimizer(run):
        checkpoint.verify_state(ranks)
    else:
        checkpoint.verify_exact_weights(ranks)


def restore_tensors(checkpoint: Source, run: RunConfig, engine: Engine) -> list[str]:
    """It gives the names of the user's own tensors that keep their initial values, which --finetune allows."""
    kept = engine.tensors.check_fit(checkpoint, may_lack=run.checkpoint.finetune)
    read: Reader = checkpoint.read_exact
    moments = []
    if _wants_optimizer(run) and (optimizer := checkpoint.optimizer_state()):
        read, stored = checkpoint.reader(MASTER), checkpoint.moments()
        moments = [moment for moment in engine.state.moments if moment in stored]
        engine.tensors.check_moments(checkpoint, moments)
        engine.state.load_state_dict(optimizer)
    weights = with_new_words(read, checkpoint.config)
    engine.load({MASTER: weights, **{moment: checkpoint.reader(moment) for moment in moments}}, kept)
    return kept


def refuse_foreign_destination(root: Path) -> None:
    """Before anything is written there, even a lock."""
    found = format_of(root)
    if found == "megatron" or (found is None and any(map(is_save, [*root.glob("iter_*"), *root.glob("global_step*")]))):
        raise UsageError(
            f"--save {root} holds Megatron-DeepSpeed's checkpoints, and is never written to; save to another folder. "
            f"To have one folder for --load and --save, make it with `python -m megatron convert --input {root} "
            "--output FOLDER --to native`"
        )
    if found not in (None, "native") or (root / native.MANIFEST).exists():
        raise UsageError(f"--save {root} holds a checkpoint that is not a run of Lockstep's; save to another folder")


def check_destination(options: CheckpointConfig, start: Source | None, iteration: int, ranks: Group) -> None:
    """Find out now, not after hours of training, whether --save can be written without harm."""
    if not options.save:
        return
    root = Path(options.save)
    refuse_foreign_destination(root)
    is_own = start is not None and root.resolve() in (start.folder.parent.resolve(), start.folder.resolve().parent)
    folder = folders.latest_folder(root)
    if folder and folder.exists() and (latest := folders.iteration_of(folder) or 0) > iteration:
        advice = f"resume it with --load {root}"
        if is_own and iteration:
            advice = f"write {iteration} in {root / folders.TRACKER} to go back"
        raise UsageError(
            f"--save {root} already holds iteration {latest}, and this run starts at {iteration}; "
            f"{advice}, or save to another folder"
        )
    if options.keep_checkpoints and not is_own and (others := folders.saved_iterations(root)):
        raise UsageError(
            f"--keep-checkpoints would remove {min(others)}, which is not of the run that this one continues; "
            f"resume that with --load {root}, or save to another folder"
        )
    draft = folders.make_draft(root, ranks)
    if ranks.rank == 0:
        draft.rmdir()


def run_state(run: RunConfig, progress: Progress, schedule: Schedule, engine: Engine) -> dict[str, Any]:
    """What the manifest says of the run."""
    options, curriculum = run.checkpoint, run.schedule.deepspeed_curriculum
    return {
        "tokenizer": asdict(run.tokenizer),
        "training": {
            "consumed_samples": progress.consumed_samples,
            "consumed_tokens": progress.consumed_tokens,
            "consumed_valid_samples": progress.consumed_valid_samples,
            "sample_order": _sample_order(run, schedule),
            "shuffled_for": progress.shuffled_for,
            "corpora": progress.corpora,
            "curriculum_length": curriculum.length(progress.iteration + 1) if curriculum else None,
            "schedule": schedule.state_dict(),
            "optimizer": None if options.no_save_optim else engine.state.state_dict(),
        },
        "random": None if options.no_save_rng else {"dropout_seed": progress.dropout_seed},
    }
