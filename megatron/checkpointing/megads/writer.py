"""Writes a checkpoint for one of Megatron-DeepSpeed's three loaders, at any TP and PP."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.megads import expert_files, loaders, saved_args
from megatron.checkpointing.megads.places import LAYOUTS, Expert, Sharding
from megatron.checkpointing.source import EMBEDDING, logical_tensors
from megatron.config import ModelConfig
from megatron.config.conversion import Target
from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError
from megatron.parallel.slices import Reader, Slice

_ROWS_AT_ONCE = 1024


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
    loader = loaders.choose(config, target)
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

    read = _with_padding(config, read)
    if loader == "plain":
        folder = _write_plain(root, sharding, read, header, target)
    else:
        folder = root / f"global_step{header['iteration']}"
        folder.mkdir()
        if loader == "engine":
            _write_engine(folder, sharding, read, header)
        else:
            _write_pipeline(folder, sharding, read, header, target.pp)
        (root / "latest").write_text(folder.name)
        (root / folders.TRACKER).write_text(str(header["iteration"]))
    hf_files.write(folder / hf_files.FOLDER, files)

    releases = "before" if layout == "interleaved" else "since"
    return [
        f"written with the {layout} QKV layout ({LAYOUTS[layout]}), for releases {releases} December 2024",
        *loaders.notes(loader, config, args),
    ]


def _with_padding(config: ModelConfig, read: Reader) -> Reader:
    """Reads past the vocabulary's end too, where every row is the mean of the real ones.

    Upstream's softmax includes its padding. A row of zeros would take nearly all the probability from a model whose
    logits are far below zero, as GPT-2's are. The mean row is never likelier than the average word.
    """
    logical = logical_tensors(config)

    @cache
    def mean_row(name: str) -> Tensor:
        whole = logical[name]
        total = torch.zeros(whole.shape[1], dtype=torch.float64, device="cpu")
        for start in whole.span[::_ROWS_AT_ONCE]:
            rows = read(replace(whole, span=whole.span[start : start + _ROWS_AT_ONCE]))
            total += rows.sum(0, dtype=torch.float64)
        return (total / len(whole.span)).to(rows.dtype)

    def read_padded(part: Slice) -> Tensor:
        real = logical[part.name].span[part.span.start : part.span.stop]
        if len(real) == len(part.span):
            return read(part)
        padding = mean_row(part.name).expand(len(part.span) - len(real), -1)
        return torch.cat([read(replace(part, span=real)), padding]) if real else padding

    return read_padded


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


def _write_engine(folder: Path, sharding: Sharding, read: Reader, header: dict[str, Any]) -> None:
    """A file for each TP rank, and one for its part of each expert."""
    config, layers = sharding.config, sharding.config.expert_layers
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


def _write_pipeline(folder: Path, sharding: Sharding, read: Reader, header: dict[str, Any], stages: int) -> None:
    """A file for each TP rank's part of each module. The ranks' own files hold no weights."""
    modules: dict[int, dict[str, list[Slice]]] = defaultdict(lambda: defaultdict(list))
    for part in logical_tensors(sharding.config).values():
        position, key = _pipeline_place(sharding, part)
        modules[position][key].append(part)
    for position, parts_by_key in modules.items():
        for rank in range(sharding.tp):
            tensors = {key: _shard(sharding, read, rank, parts) for key, parts in parts_by_key.items()}
            torch.save(tensors, folder / f"layer_{position:02d}-model_{rank:02d}-model_states.pt")
    ranks = sharding.tp * stages
    state = header | {"module": None, "dp_world_size": 1, "mp_world_size": ranks}
    for rank in range(ranks):
        torch.save(state, folder / f"mp_rank_{rank:02d}_model_states.pt")


def _pipeline_place(sharding: Sharding, part: Slice) -> tuple[int, str]:
    """The module's position in `GPTModelPipe`, whose first is a cast, and the tensor's key within the module."""
    layer, module, kind = part.address
    key = sharding.place(part).key
    if layer is not None:
        return layer + 2, key.removeprefix(f"layers.{layer}.")
    if module == "final_norm":
        return sharding.config.num_layers + 2, kind
    if module == "output_layer":
        return sharding.config.num_layers + 3, f"lm_head.{kind}"
    return 1, key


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
    """One stored tensor."""
    tensor = None
    for part in parts:
        place = sharding.place(part)
        first = rank * len(place.rows) if place.sharded else 0
        values = read(replace(part, span=range(first, first + len(place.rows))))
        tensor = values.new_zeros(place.shape) if tensor is None else tensor
        tensor.index_copy_(part.dim, place.rows, values)
    assert tensor is not None
    return tensor


def _on_disk(tensor: Tensor, scratch: Path) -> Tensor:
    """The same values, mapped from a file: `torch.save` needs all of a rank's tensors at once, and memory must not."""
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
