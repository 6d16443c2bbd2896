"""Writes Megatron-DeepSpeed's plain checkpoint, at any TP and PP, or for experts that of DeepSpeed's engine."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.megads import expert_files, saved_args
from megatron.checkpointing.megads.places import LAYOUTS, Expert, Sharding
from megatron.checkpointing.source import EMBEDDING, logical_tensors
from megatron.config import ModelConfig
from megatron.config.conversion import Target
from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError
from megatron.parallel.slices import Reader, Slice


def write(
    root: Path,
    config: ModelConfig,
    read: Reader,
    files: hf_files.Files,
    tokenizer: TokenizerConfig | None,
    target: Target,
    rotary_fault: str | None,
) -> list[str]:
    """Returns notes for the user."""
    if min(target.tp, target.pp) < 1 or config.num_layers % target.pp:
        raise UsageError(
            f"--target-tp {target.tp} and --target-pp {target.pp} must be positive, and the latter must divide the "
            f"{config.num_layers} layers"
        )
    if config.has_experts and target.pp > 1:
        raise UsageError(f"a model with experts is written as one pipeline stage; remove --target-pp {target.pp}")
    # Releases since December 2024 read the concatenated layout, but break grouped heads and rotary.
    needs_older = config.rotary_channels or config.num_key_value_heads < config.num_attention_heads
    layout = target.qkv_layout or ("interleaved" if needs_older else "concatenated")
    if layout not in ("interleaved", "concatenated"):
        raise UsageError(f"--qkv-layout {layout} cannot be written; use interleaved or concatenated")
    if target.make_vocab_size_divisible_by is not None:
        config = replace(config, make_vocab_size_divisible_by=target.make_vocab_size_divisible_by)
    multiple = config.make_vocab_size_divisible_by * target.tp
    padded_vocab_size = math.ceil((config.vocab_size or 0) / multiple) * multiple
    sharding = Sharding(config, target.tp, layout, padded_vocab_size)
    sharding.check()
    args = saved_args.export_args(sharding, target.pp, tokenizer, rotary_fault)
    header = {"args": args, "checkpoint_version": 3.0, "iteration": target.iteration or 0}

    releases = "before" if layout == "interleaved" else "since"
    notes = [f"written with the {layout} QKV layout ({LAYOUTS[layout]}), for releases {releases} December 2024"]
    if config.has_experts:
        folder = _write_engine(root, sharding, read, header)
        flags = saved_args.expert_flags(args)
        notes.append(
            f"written for DeepSpeed's engine; load it with --deepspeed --no-pipeline-parallel --finetune {flags}"
        )
    else:
        folder = _write_plain(root, sharding, read, header, target)
    hf_files.write(folder / hf_files.FOLDER, files)
    return notes


def _write_plain(root: Path, sharding: Sharding, read: Reader, header: dict[str, Any], target: Target) -> Path:
    folder = root / "release" if target.iteration is None else folders.iteration_folder(root, target.iteration)
    for rank in range(target.tp):
        for stage in range(target.pp):
            name = f"mp_rank_{rank:02d}_{stage:03d}" if target.pp > 1 else f"mp_rank_{rank:02d}"
            path = folder / name / "model_optim_rng.pt"
            path.parent.mkdir(parents=True)
            model = _stage(sharding, read, rank, stage, target.pp, path.parent)
            torch.save({**header, "model": model}, path)
    (root / folders.TRACKER).write_text("release" if target.iteration is None else str(target.iteration))
    return folder


def _write_engine(root: Path, sharding: Sharding, read: Reader, header: dict[str, Any]) -> Path:
    """Upstream loads experts only through DeepSpeed."""
    config, layers = sharding.config, sharding.config.expert_layers
    folder = root / f"global_step{header['iteration']}"
    folder.mkdir()
    experts: dict[Expert, dict[str, list[Slice]]] = defaultdict(lambda: defaultdict(list))
    for part in logical_tensors(config).values():
        place = sharding.place(part)
        if place.expert is not None:
            experts[place.expert][f"language_model.encoder.{place.key}"].append(part)
    counts = [config.experts_in(layer) for layer in layers]
    state = header | {"num_experts": counts, "dp_world_size": 1, "mp_world_size": sharding.tp}
    for rank in range(sharding.tp):
        module = _stage(sharding, read, rank, 0, 1, folder)
        torch.save(state | {"module": module}, folder / f"mp_rank_{rank:02d}_model_states.pt")
        for expert, parts_by_key in experts.items():
            tensors = {key: _shard(sharding, read, rank, parts) for key, parts in parts_by_key.items()}
            torch.save(tensors, folder / expert_files.file_name(layers.index(expert.layer), expert.number, rank))
    (root / "latest").write_text(folder.name)
    (root / folders.TRACKER).write_text(str(header["iteration"]))
    return folder


def _stage(sharding: Sharding, read: Reader, rank: int, stage: int, stages: int, scratch: Path) -> dict[str, Any]:
    """One rank's nested state dict, without the routed experts."""
    config, logical = sharding.config, logical_tensors(sharding.config)
    per_stage, is_last = config.num_layers // stages, stage == stages - 1
    language_model: dict[str, Any] = {"encoder": {}}
    model = {"language_model": language_model}
    dense = [part for part in logical.values() if sharding.place(part).expert is None]
    for key, group in groupby(dense, key=lambda part: sharding.place(part).key):
        parts = list(group)
        layer, module, kind = parts[0].address
        if layer is not None and layer // per_stage == stage:
            parent, key = language_model["encoder"], key.replace(f".{layer}.", f".{layer % per_stage}.", 1)
        elif module.endswith("_embeddings") and stage == 0:
            parent, key = language_model.setdefault("embedding", {}).setdefault(module, {}), kind
        elif module == "final_norm" and is_last:
            parent = language_model["encoder"]
        elif module == "output_layer" and is_last:
            parent, key = language_model.setdefault(module, {}), kind
        else:
            continue
        parent[key] = _on_disk(_shard(sharding, read, rank, parts), scratch)
    if is_last and stages > 1 and not config.untie_embeddings_and_output_weights:
        head = _shard(sharding, read, rank, [logical[EMBEDDING]])
        model["word_embeddings_for_head"] = {"weight": _on_disk(head, scratch)}
    return model


def _shard(sharding: Sharding, read: Reader, rank: int, parts: Iterable[Slice]) -> Tensor:
    """One stored tensor. Rows of vocabulary padding are zeros."""
    tensor = None
    for part in parts:
        place = sharding.place(part)
        first = rank * len(place.rows) if place.sharded else 0
        span = part.span[first : first + len(place.rows)]
        # A rank of nothing but padding still needs the dtype.
        values = read(replace(part, span=span or range(1))).narrow(part.dim, 0, len(span))
        tensor = values.new_zeros(place.shape) if tensor is None else tensor
        tensor.index_copy_(part.dim, place.rows[: len(span)], values)
    assert tensor is not None
    return tensor


def _on_disk(tensor: Tensor, scratch: Path) -> Tensor:
    """The same values, mapped from a file: `torch.save` needs all of a rank's tensors at once, and memory must not."""
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
