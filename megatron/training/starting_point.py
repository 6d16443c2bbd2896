"""The checkpoint that --load names, and the model that a run trains from it."""

from dataclasses import replace
from pathlib import Path

from megatron.checkpointing.formats import format_of, open_checkpoint
from megatron.checkpointing.native import NativeCheckpoint
from megatron.checkpointing.source import Source, differences
from megatron.config import ModelConfig
from megatron.errors import UsageError
from megatron.run_config import CheckpointConfig, RunConfig

_TUNABLE = ("layernorm_epsilon", "rope_theta")  # --finetune may change these


def find_checkpoint(options: CheckpointConfig, only_evaluates: bool) -> Source | None:
    """None without --load, and on the first start of a run that resumes itself."""
    if not options.load:
        return None
    root, weights_suffice = Path(options.load), options.finetune or only_evaluates
    path = root / (options.load_tag or "")
    if format_of(path) is None and not options.load_tag:
        if saved := sorted([*root.glob("iter_*"), *root.glob("global_step*")]):
            raise UsageError(f"--load {root} names no latest save; choose with --load-tag, such as {saved[-1].name}")
        resumes_itself = options.save and root.resolve() == Path(options.save).resolve()
        if resumes_itself and not (weights_suffice or options.exit_on_missing_checkpoint):
            return None
    # Only weights can come from the hub.
    if not path.exists() and (options.load_tag or not weights_suffice):
        hint = "" if weights_suffice else ". A model from the hub needs --finetune"
        raise UsageError(f"--load {path} holds no checkpoint; correct it, or leave it out to start afresh{hint}")
    checkpoint = open_checkpoint(path, qkv_layout=options.qkv_layout)
    if not isinstance(checkpoint, NativeCheckpoint) and not weights_suffice:
        raise UsageError(
            f"--load {path} is a {checkpoint.format} checkpoint, whose optimizer state is not imported; "
            "add --finetune to start a new run from its weights"
        )
    return checkpoint


def fitted_model(run: RunConfig, tokenizer_size: int, checkpoint: Source | None) -> ModelConfig:
    """The run's model with its vocabulary, which a checkpoint may have made larger than the tokenizer's."""
    size = max(tokenizer_size, checkpoint.config.vocab_size or 0) if checkpoint else tokenizer_size
    model = replace(run.model, vocab_size=size)
    changed = [
        f"{name} is {there} there but {here} here"
        + {"vocab_size": " (from the tokenizer)", **dict.fromkeys(_TUNABLE, " (allowed with --finetune)")}.get(name, "")
        for name, (there, here) in (differences(checkpoint.config, model) if checkpoint else {}).items()
        if not (run.checkpoint.finetune and name in _TUNABLE)
    ]
    if checkpoint and changed:
        raise UsageError(
            f"{checkpoint.folder} holds another model: {'; '.join(changed)}. Flags that you leave out come from it"
        )
    return model
