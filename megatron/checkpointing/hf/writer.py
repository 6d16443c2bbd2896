"""Writes a model that plain transformers loads."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpointing import folders, hf_files, tokenizer_classes
from megatron.checkpointing.hf import configs, names
from megatron.checkpointing.source import file_bytes, logical_tensors
from megatron.config import ModelConfig
from megatron.data.tokenizer import MANIFEST
from megatron.parallel.slices import Reader


def write(
    folder: Path, config: ModelConfig, read: Reader, files: hf_files.Files, special_ids: Mapping[str, int | None]
) -> list[str]:
    """`special_ids` are for a model that has no config.json to give them. Returns notes for the user."""
    theirs = configs.to_theirs(config, json.loads(files["config.json"]) if "config.json" in files else special_ids)
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    limit, total = file_bytes(config), 0
    stored = names.stored_tensors(theirs.model_type, logical_tensors(config))
    for number, (key, (parts, transposed)) in enumerate(stored.items(), 1):
        tensor = torch.cat([read(part) for part in parts]) if len(parts) > 1 else read(parts[0])
        pending[key] = (tensor.T if transposed else tensor).contiguous()
        total += tensor.nbytes
        if number == len(stored) or sum(held.nbytes for held in pending.values()) >= limit:
            folders.save_tensors(pending, folder / str(len(shards)))
            shards.append(list(pending))
            pending = {}

    weight_map: dict[str, str] = {}
    for index, keys in enumerate(shards):
        name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / str(index)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        table = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(table, indent=2))
    if hf_files.model_type(files) != theirs.model_type:  # otherwise the tokenizer has been beside this type all along
        files = tokenizer_classes.pinned(files, theirs.model_type)
    hf_files.write(folder, files)
    older, caveats = configs.older_spellings(theirs)
    settings = json.loads(theirs.to_json_string()) | older
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    notes = [f"written as transformers' {configs.FAMILIES[theirs.model_type]}", *caveats]
    if config.swiglu and (config.hidden_dropout or config.embedding_dropout):
        notes.append("that model has no hidden dropout, which matters only if you train it further")
    if not set(files) & set(hf_files.VOCABULARIES):
        notes.append("the checkpoint has no tokenizer files, so the export has none")
    elif json.loads(files.get(MANIFEST, b"{}")).get("has_own_code"):
        notes.append("the tokenizer has code of its own, so load it with trust_remote_code=True")
    return notes
