"""What --save writes, and what --load takes from it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron.checkpointing import folders, native
from megatron.checkpointing.native import MASTER, WEIGHTS, NativeCheckpoint
from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.run_config import CheckpointConfig, RunConfig
from megatron.training.engine import Engine
from megatron.training.schedule import Schedule

# What a model's weights mean, and the flags that decide it.
_ARCHITECTURE = {
    "num_layers": "--num-layers",
    "hidden_size": "--hidden-size",
    "num_attention_heads": "--num-attention-heads",
    "num_key_value_heads": "--num-key-value-heads",
    "kv_channels": "--kv-channels",
    "ffn_hidden_size": "--ffn-hidden-size",
    "vocab_size": "the tokenizer",
    "normalization": "--normalization",
    "activation": "--swiglu, --openai-gelu, --no-bias-gelu-fusion",
    "add_bias_linear": "--disable-bias-linear",
    "learned_positions": "--use-rotary-position-embeddings, --no-position-embedding",
    "rotary_channels": "--use-rotary-position-embeddings, --rotary-percent",
    "untie_embeddings_and_output_weights": "--untie-embeddings-and-output-weights",
}


@dataclass
class Progress:
    dropout_seed: int  # with the iteration, this is all of a run's random state
    iteration: int = 0
    consumed_samples: int = 0
    consumed_tokens: int = 0
    consumed_valid_samples: int = 0


def find_checkpoint(run: RunConfig) -> NativeCheckpoint | None:
    """The checkpoint to start from, checked against the flags. None on the first start of a run that resumes itself."""
    options = run.checkpoint
    if not options.load:
        return None
    root = Path(options.load)
    if options.load_tag:
        checkpoint = NativeCheckpoint(root / options.load_tag)
    elif (root / folders.TRACKER).exists() or (root / native.MANIFEST).exists():
        checkpoint = NativeCheckpoint.find(root)
    elif saved := sorted(root.glob("iter_*")):
        raise UsageError(f"--load {root} has no {folders.TRACKER}; choose with --load-tag, such as {saved[-1].name}")
    elif _resumes_itself(options) and not (options.finetune or options.exit_on_missing_checkpoint):
        return None
    else:
        raise UsageError(f"--load {root} holds no checkpoint; correct it, or leave it out to start from random weights")
    _check_model(run.model, checkpoint, options.finetune)
    return checkpoint


def _resumes_itself(options: CheckpointConfig) -> bool:
    return bool(options.load and options.save and Path(options.load).resolve() == Path(options.save).resolve())


def _check_model(config: ModelConfig, checkpoint: NativeCheckpoint, finetune: bool) -> None:
    fields = dict(_ARCHITECTURE)
    if config.learned_positions:
        fields["max_position_embeddings"] = "--max-position-embeddings"
    if not finetune:
        fields["layernorm_epsilon"] = "--layernorm-epsilon; --finetune may change it"
        if config.rotary_channels:
            fields["rope_theta"] = "--rotary-position-embeddings-theta; --finetune may change it"
    differences = [
        f"{name} is {getattr(checkpoint.config, name)} there but {getattr(config, name)} here ({source})"
        for name, source in fields.items()
        if getattr(checkpoint.config, name) != getattr(config, name)
    ]
    if differences:
        raise UsageError(f"{checkpoint.folder} holds another model: {'; '.join(differences)}")


def restore_progress(checkpoint: NativeCheckpoint | None, run: RunConfig, schedule: Schedule) -> Progress:
    options = run.checkpoint
    if checkpoint is None or options.finetune:
        return Progress(run.loop.seed)
    training, random = checkpoint.manifest.get("training"), checkpoint.manifest.get("random")
    if not training:
        raise UsageError(f"{checkpoint.folder} holds weights but no run to resume; add --finetune")
    if _wants_optimizer(run):
        if not training["optimizer"]:
            raise UsageError(f"{checkpoint.folder} has no optimizer state; add --no-load-optim to start it afresh")
        if training["optimizer"]["name"] != run.optimizer.optimizer:
            raise UsageError(
                f"{checkpoint.folder} holds the state of {training['optimizer']['name']}, not of "
                f"--optimizer {run.optimizer.optimizer}; add --no-load-optim to start it afresh"
            )
    if options.no_load_lr_state or run.loop.skip_train:
        schedule.begin_at(training["consumed_tokens"])
    else:
        schedule.load_state_dict(training["schedule"])
    seed = random["dropout_seed"] if random and not options.no_load_rng else run.loop.seed
    counts = (training[name] for name in ("consumed_samples", "consumed_tokens", "consumed_valid_samples"))
    return Progress(seed, checkpoint.iteration, *counts)


def _wants_optimizer(run: RunConfig) -> bool:
    return not (run.checkpoint.finetune or run.checkpoint.no_load_optim or run.loop.skip_train)


def _sample_order(run: RunConfig, schedule: Schedule) -> dict[str, Any]:
    """What decides the order of the training samples, by flag."""
    return {
        "--seed": run.loop.seed,
        "--data-path": " ".join(run.data.data_path or run.data.train_data_path),
        "--split": run.data.split,
        "--seq-length": run.data.seq_length,
        "--dataloader-type": run.data.dataloader_type,
        "--train-samples": schedule.train_samples,
    }


def order_changes(checkpoint: NativeCheckpoint, run: RunConfig, schedule: Schedule) -> list[str]:
    """Changing the data in mid-run is allowed, but the run keeps its position, so samples may repeat or be missed."""
    if run.checkpoint.finetune or run.loop.skip_train:
        return []
    before, now = checkpoint.manifest["training"]["sample_order"], _sample_order(run, schedule)
    return [f"{name} was {before[name]} and is {value}" for name, value in now.items() if before[name] != value]


def restore_tensors(checkpoint: NativeCheckpoint, run: RunConfig, engine: Engine) -> None:
    kinds = {MASTER: MASTER if MASTER in checkpoint.tensors else WEIGHTS}
    if _wants_optimizer(run):
        kinds |= {moment: moment for moment in engine.state.moments if moment in checkpoint.tensors}
        engine.state.load_state_dict(checkpoint.manifest["training"]["optimizer"])
    checkpoint.verify(kinds.values(), engine.mesh.world)
    engine.state.load({kind: checkpoint.reader(stored) for kind, stored in kinds.items()})


def check_destination(options: CheckpointConfig, iteration: int, ranks: Group) -> None:
    """Find out now, not after hours of training, whether --save can be written without harm."""
    if not options.save:
        return
    root = Path(options.save)
    latest = folders.latest_iteration(root)
    if latest is not None and latest > iteration:
        raise UsageError(
            f"--save {root} already holds iteration {latest}, and this run starts at {iteration}; "
            f"resume it with --load {root}, or save to another folder"
        )
    draft = folders.make_draft(root, ranks)
    if ranks.rank == 0:
        draft.rmdir()


def save(run: RunConfig, progress: Progress, schedule: Schedule, engine: Engine) -> Path:
    options = run.checkpoint
    assert options.save
    state = {
        "tokenizer": asdict(run.tokenizer),
        "training": {
            "consumed_samples": progress.consumed_samples,
            "consumed_tokens": progress.consumed_tokens,
            "consumed_valid_samples": progress.consumed_valid_samples,
            "sample_order": _sample_order(run, schedule),
            "schedule": schedule.state_dict(),
            "optimizer": None if options.no_save_optim else engine.state.state_dict(),
        },
        "random": None if options.no_save_rng else {"dropout_seed": progress.dropout_seed},
    }
    tensors = engine.state.tensors(with_optimizer=not options.no_save_optim)
    return native.save(Path(options.save), progress.iteration, run.model, tensors, state, engine.mesh.world)
