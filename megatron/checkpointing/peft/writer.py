"""Writes an adapter that peft loads onto the original transformers model."""

import json
from dataclasses import replace
from pathlib import Path

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.hf.writer import choose_family
from megatron.checkpointing.peft.layout import CONFIG, WEIGHTS, stored_factors
from megatron.checkpointing.source import Source, differences
from megatron.config import ModelConfig
from megatron.config.lora import NO_ADAPTER
from megatron.errors import UsageError
from megatron.families import configs
from megatron.families.adapters import linear_paths, peft_names, target_modules
from megatron.families.experts import routing_notes
from megatron.families.family import Family
from megatron.parallel.slices import Reader

_WAY_OUT = "use --to hf for the merged model"


def write(folder: Path, source: Source, read: Reader, files: hf_files.Files) -> list[str]:
    """Returns notes for the user."""
    config = source.config
    if not config.lora_rank:
        raise UsageError(f"{source.folder} has no LoRA adapter, since it was not trained with --lora-rank; use --to hf")
    family = hf_files.stored_family(source) or choose_family(replace(config, **NO_ADAPTER), {}).family
    _check_targets(family, config)
    notes = _compare_with_base(source) + routing_notes(config)

    factors = {
        key: stored.join({part.name: read(part) for part in stored.parts}).contiguous()
        for key, stored in stored_factors(family, config).items()
    }
    folders.save_tensors(factors, folder / WEIGHTS[0])
    hf_files.write(folder, {name: content for name, content in files.items() if name != "config.json"})
    alpha = float(config.lora_alpha or config.lora_rank)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.base_name,
        "r": config.lora_rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": config.lora_dropout,
        "target_modules": target_modules(family, config),
        "fan_in_fan_out": family.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    return notes


def _check_targets(family: Family, config: ModelConfig) -> None:
    """Only a model that did not come from transformers can have adapters that cut across its family's modules."""
    paths = linear_paths(family)
    if homeless := [target for target in config.adapter_targets if target not in paths]:
        raise UsageError(
            f"the adapter of {homeless[0]} is not that of one module of {family.model_class}; {_WAY_OUT}, or train "
            f"with --lora-targets from {', '.join(peft_names(family, paths))}"
        )


def _compare_with_base(source: Source) -> list[str]:
    """An adapter cannot carry the other changes that fine-tuning may make to a model."""
    if source.base_name is None:
        return [
            "its base is not a transformers model as it was loaded, so base_model_name_or_path is empty; convert the "
            "checkpoint that the adapter started from with --to hf, and load the adapter onto that"
        ]
    original = configs.read_config(configs.parse(hf_files.read_json(source.hf_files["config.json"])))
    changed = differences(original, replace(source.config, **NO_ADAPTER))
    changed.pop("untie_embeddings_and_output_weights", None)  # the base's tensors have settled that
    notes = [f"written as peft's adapter of {source.base_name}"]
    if changed.pop("vocab_size", None):
        notes.append(
            f"the tokenizer has more words than that model; to use them, call resize_token_embeddings"
            f"({source.config.vocab_size}) on it, or {_WAY_OUT}"
        )
    if changed:
        listed = "; ".join(f"{name} is {here}, not {there}" for name, (there, here) in changed.items())
        raise UsageError(f"an adapter cannot record how the run changed {source.base_name} ({listed}); {_WAY_OUT}")
    return notes
