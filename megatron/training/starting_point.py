"""The checkpoint that --load names, and the model that a run trains from it."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from megatron.checkpointing import hf_files
from megatron.checkpointing.adapted import Merged, WithNewAdapter
from megatron.checkpointing.formats import format_of, open_checkpoint
from megatron.checkpointing.hf.writer import can_export
from megatron.checkpointing.native import NativeCheckpoint
from megatron.checkpointing.source import Source, differences
from megatron.config import ModelConfig
from megatron.config.architecture import RESOLVED_AS
from megatron.config.longer_context import ROTARY_FIELDS
from megatron.config.lora import ADAPTER_PROPERTIES, NO_ADAPTER
from megatron.config.run import CheckpointConfig, RunConfig
from megatron.errors import UsageError
from megatron.families.adapters import family_targets
from megatron.model import GPTModel

# --finetune may change these, and so may a run that only evaluates.
_TUNABLE = ("layernorm_epsilon", *ADAPTER_PROPERTIES, *(RESOLVED_AS.get(name, name) for name in ROTARY_FIELDS))


def find_checkpoint(options: CheckpointConfig, only_evaluates: bool) -> Source | None:
    """None without --load, and if nothing has been saved there yet."""
    if not options.load:
        return None
    root = Path(options.load)
    weights_suffice = options.finetune or only_evaluates
    path = root / (options.load_tag or "")
    if format_of(path) is None and not options.load_tag:
        if saved := sorted([*root.glob("iter_*"), *root.glob("global_step*")]):
            raise UsageError(f"--load {root} names no latest save; choose with --load-tag, such as {saved[-1].name}")
        resumes_itself = options.save and root.resolve() == Path(options.save).resolve()
        is_unused = not root.is_file() and not any(root.glob("[!.]*"))
        if (resumes_itself or is_unused) and not (weights_suffice or options.exit_on_missing_checkpoint):
            return None
    # Only weights can come from the hub.
    if not path.exists() and (options.load_tag or not weights_suffice):
        raise UsageError(f"--load {path} holds no checkpoint; correct it, or leave it out to start afresh")
    checkpoint = open_checkpoint(path, qkv_layout=options.qkv_layout, allows_own_tensors=True, keeps_adapter=True)
    if not (weights_suffice or checkpoint.training or isinstance(checkpoint, NativeCheckpoint)):
        raise UsageError(
            f"--load {path} is a {checkpoint.format} checkpoint, which holds weights but no run to resume; "
            "add --finetune to start a new run from its weights"
        )
    return checkpoint


def fitted_model(run: RunConfig, tokenizer_size: int, checkpoint: Source | None) -> ModelConfig:
    """The run's model with its vocabulary, which a checkpoint may have made larger than the tokenizer's."""
    model = replace(run.model, vocab_size=vocabulary_size(tokenizer_size, checkpoint.config if checkpoint else None))
    if model.lora_rank:
        family = hf_files.stored_family(checkpoint) if checkpoint else None
        targets = family_targets(family, model) if family else model.adapter_targets
        model = replace(model, lora_targets=targets)
    check_same_model(model, checkpoint, run.checkpoint.finetune, run.loop.skip_train)
    if checkpoint and not run.loop.skip_train:
        hf_files.refuse_untrainable(checkpoint)
        checkpoint.notes.extend(_export_warnings(model, checkpoint))
    return model


def _export_warnings(model: ModelConfig, checkpoint: Source) -> list[str]:
    """`convert` would say this only once the training has been paid for."""
    path = checkpoint.hf_files.get("config.json")
    if path is None or all(getattr(model, name) == getattr(checkpoint.config, name) for name in ROTARY_FIELDS):
        return []
    if can_export(replace(model, **NO_ADAPTER), hf_files.read_json(path)):
        return []
    return [
        "warning: no transformers config can state this model with these rotary settings, so `convert --to hf` will "
        "refuse the result; docs/conversion.md lists the scalings of each family"
    ]


def vocabulary_size(tokenizer_size: int, loaded: ModelConfig | None) -> int:
    return max(tokenizer_size, loaded.vocab_size or 0) if loaded else tokenizer_size


def flags_model(checkpoint: Source) -> ModelConfig:
    """What the flags described, if a script made its model from that. On resuming it must be given the same again."""
    if isinstance(checkpoint, NativeCheckpoint) and checkpoint.manifest.get("flags_model"):
        return ModelConfig(**checkpoint.manifest["flags_model"])
    return checkpoint.config


def built_model(module: nn.Module, run: RunConfig, checkpoint: Source | None) -> ModelConfig:
    """What the task really built, which is what checkpoints must describe. A script may have changed the config."""
    model = find_gpt(module).config
    if model.params_dtype != run.model.params_dtype:
        raise UsageError(f"the model is in {model.params_dtype} and the run in {run.model.params_dtype}; use the flags")
    check_same_model(model, checkpoint, run.checkpoint.finetune, run.loop.skip_train)
    return model


def with_adapter_of(model: ModelConfig, checkpoint: Source, seed: int) -> Source:
    """The checkpoint as `model` starts from it. An adapter other than the model's is merged into the weights."""
    if differences(checkpoint.config, model).keys().isdisjoint(ADAPTER_PROPERTIES):
        return checkpoint
    plain = Merged(checkpoint) if checkpoint.config.lora_rank else checkpoint
    return WithNewAdapter(plain, model, seed) if model.lora_rank else plain


def find_gpt(module: nn.Module) -> GPTModel:
    found = [each for each in module.modules() if isinstance(each, GPTModel)]
    if len(found) != 1:
        raise UsageError(f"the model must be or hold one GPTModel, but {type(module).__name__} holds {len(found)}")
    return found[0]


def check_same_model(model: ModelConfig, checkpoint: Source | None, finetunes: bool, only_evaluates: bool) -> None:
    if checkpoint is not None:
        check_same_config(model, checkpoint.config, checkpoint.folder, finetunes, only_evaluates)


def check_same_config(
    model: ModelConfig, stored: ModelConfig, source: Path | str, finetunes: bool, only_evaluates: bool
) -> None:
    changed = []
    for name, (there, here) in differences(stored, model).items():
        change = f"{name} is {there} there but {here} here"
        if name == "vocab_size":
            if (model.vocab_size or 0) < (stored.vocab_size or 0):
                changed.append(f"{change} (from the tokenizer)")
            elif not finetunes:
                changed.append(f"{change} (from the tokenizer; --finetune adds rows for its new words)")
        elif name not in _TUNABLE:
            changed.append(change)
        elif not (finetunes or only_evaluates):
            changed.append(f"{change} (allowed with --finetune)")
    if changed:
        raise UsageError(f"{source} holds another model: {'; '.join(changed)}. Flags that you leave out come from it")
