"""Writes a model that plain transformers loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from megatron.checkpointing import folders, hf_files, tokenizer_classes
from megatron.checkpointing.source import file_bytes, logical_tensors, lost_in_export
from megatron.config import ModelConfig
from megatron.data.tokenizer import MANIFEST
from megatron.errors import UsageError
from megatron.families import FAMILIES
from megatron.families.configs import parse, read_config, write_config
from megatron.families.experts import routing_notes
from megatron.families.family import Family
from megatron.families.tensors import Stored, stored_tensors
from megatron.parallel.slices import Reader


class _Export(NamedTuple):
    family: Family
    document: dict[str, Any]  # config.json
    stored: dict[str, Stored]
    read_back: ModelConfig


def write(
    folder: Path, config: ModelConfig, read: Reader, files: hf_files.Files, special_ids: Mapping[str, int | None]
) -> list[str]:
    """`special_ids` are for a model that has no config.json to give them. Returns notes for the user."""
    original = json.loads(files["config.json"]) if "config.json" in files else special_ids
    family, document, stored, read_back = choose_family(config, original)
    _write_weights(folder, stored, read, file_bytes(config))
    if hf_files.model_type(files) != family.model_type:  # otherwise the tokenizer has been beside this type all along
        files = tokenizer_classes.pinned(files, family.model_type)
    hf_files.write(folder, files)
    (folder / "config.json").write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
    return [
        f"written as transformers' {family.model_class}",
        *family.export_notes(config),
        *routing_notes(config),
        *_notes(config, read_back, files),
    ]


def _notes(config: ModelConfig, read_back: ModelConfig, files: hf_files.Files) -> list[str]:
    notes = []
    has_dropout = config.hidden_dropout or config.embedding_dropout
    if has_dropout and not (read_back.hidden_dropout or read_back.embedding_dropout):
        notes.append("that model has no hidden dropout, which matters only if you train it further")
    if config.embedding_padding_id not in (None, read_back.embedding_padding_id):
        notes.append(
            f"the export does not record embedding_padding_id {config.embedding_padding_id}, "
            "which matters only if you train it further"
        )
    if not hf_files.has_vocabulary(files):
        notes.append("the checkpoint has no tokenizer files, so the export has none")
    elif json.loads(files.get(MANIFEST, b"{}")).get("has_own_code"):
        notes.append("the tokenizer has code of its own, so load it with trust_remote_code=True")
    return notes


def can_export(config: ModelConfig, original: Mapping[str, Any]) -> bool:
    try:
        choose_family(config, original)
    except UsageError:
        return False
    return True


def choose_family(config: ModelConfig, original: Mapping[str, Any]) -> _Export:
    """The family of the `original` config.json if it computes what `config` does, or else the first one that does."""
    obstacles: dict[str, list[str]] = {}
    candidates = [family for family in FAMILIES.values() if family.has_experts == config.has_experts]
    for family in sorted(candidates, key=lambda family: family.model_type != original.get("model_type")):
        try:
            document = json.loads(write_config(family, config, original).to_json_string()) | family.write_legacy(config)
            document["torch_dtype"] = str(config.params_dtype).removeprefix("torch.")  # transformers 4's key
            # An unknown key can only be the original's, from a release that loaded the model without it.
            read_back = read_config(parse(document), refuse_unknown=False)
            lost = lost_in_export(config, read_back)
            if not lost:
                stored = stored_tensors(family, logical_tensors(config).values(), config.kv_channels)
                if family.head_key in stored:
                    stored[family.saved_head_key] = stored.pop(family.head_key)
                return _Export(family, document, stored, read_back)
            obstacles[family.model_type] = [f"{name} is {ours}, not {other}" for name, (ours, other) in lost.items()]
        except UsageError as error:
            obstacles[family.model_type] = [str(error)]
    closest_first = sorted(obstacles, key=lambda name: len(obstacles[name]))
    reasons = "".join(f"\n  {name}: {'; '.join(obstacles[name])}" for name in closest_first)
    way_out = "use --to native, or try --to megatron"
    raise UsageError(f"no supported transformers model computes this one; {way_out}{reasons}")


def _write_weights(folder: Path, stored: Mapping[str, Stored], read: Reader, shard_bytes: int) -> None:
    """Shards are written under their numbers and then renamed, since their names include how many there are."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total_bytes = 0
    for number, (key, tensor) in enumerate(stored.items(), 1):
        pending[key] = tensor.join({part.name: read(part) for part in tensor.parts}).contiguous()
        total_bytes += pending[key].nbytes
        if number == len(stored) or sum(held.nbytes for held in pending.values()) >= shard_bytes:
            folders.save_tensors(pending, folder / str(len(shards)))
            shards.append(list(pending))
            pending = {}

    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, keys in enumerate(shards):
        name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    table = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(table, indent=2))
