"""Finds the tensors in Megatron-DeepSpeed's three kinds of folder, and gives them one set of keys.

Those are `word_embeddings.weight`, `layers.N.mlp.dense_h_to_4h.weight` and so on, with N counted over all stages.
"""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import count
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.checkpointing import folders
from megatron.checkpointing.pickles import Pickles
from megatron.checkpointing.source import some
from megatron.errors import UsageError

_SPELLINGS = (
    (r"^(module\.)*(language_model\.)?(embedding\.|encoder\.|transformer\.|tied_modules\.embed\.)?", ""),
    (r"(^|\.)attention\.", r"\1self_attention."),
    (r"qkv_linear_", "query_key_value."),  # FPDT's
    (r"qkv_dense_", "dense."),
    (r"^lm_head\.", "output_layer."),
)
EXPERT_FILES = "*expert_*_mp_rank_*_model_states.pt"
_NOT_WEIGHTS = re.compile(r"^word_embeddings_for_head\.|inv_freq$|_extra_state$")


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    get: Callable[[], Tensor]


Shard = dict[str, Entry]  # one TP rank's tensors


def is_save(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*")) or any(folder.glob("layer_*-model_*.pt"))


def find_save(path: Path) -> Path | None:
    """The folder of one save: `path` itself, or the one that it names as the latest."""
    tracked = folders.latest_folder(path)
    latest = path / "latest"  # DeepSpeed's own tracker
    tag = ""
    if latest.is_file():
        tag = latest.read_text(encoding="utf-8-sig", errors="replace").strip()
    elif tracked:
        tag = re.sub(r"iter_0*(?=\d)", "global_step", tracked.name)
    is_file_name = tag.isprintable() and len(tag) < 256
    tagged = path / tag if is_file_name else None
    for folder in (tracked, tagged, path):
        if folder and is_save(folder):
            return folder
    if latest.is_file():
        saves = [folder.name for folder in path.glob("*") if is_save(folder)]
        way_out = f"write in it one of {some(saves)}" if saves else "give a folder that holds one"
        raise UsageError(f"{latest} holds {tag[:40]!r}, which names no saved checkpoint; {way_out}")
    return None


class Save:
    """The files of one iteration."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.pickles = folder, Pickles()
        described = sorted([*folder.glob("mp_rank_*/model*_rng.pt"), *folder.glob("*mp_rank_*_model_states.pt")])
        described = [path for path in described if not path.match(EXPERT_FILES)]
        if not described:
            raise UsageError(f"{folder} lacks mp_rank_00/model_optim_rng.pt or mp_rank_00_model_states.pt")
        first, state = described[0], self.pickles[described[0]]
        if not isinstance(state.get("args"), Namespace):
            raise UsageError(f"{first} holds no args, so it is not Megatron-DeepSpeed's or does not describe its model")
        self._first = first
        self.args: Namespace = state["args"]
        self.version: float = state.get("checkpoint_version", 0)
        self.iteration: int = state.get("iteration", 0)
        self.tp: int = getattr(self.args, "tensor_model_parallel_size", getattr(self.args, "model_parallel_size", 1))
        self.pp: int = getattr(self.args, "pipeline_model_parallel_size", 1)
        self.stages: dict[int, int] = {}  # each layer's, in a DeepSpeed pipeline with experts
        self.is_plain = first.parent != folder
        self._first_layer = 2  # its position in a DeepSpeed pipeline
        read: Callable[[int], Shard]
        if self.is_plain:
            self.kind, read = "plain", self._plain
        elif first.name.startswith("zero_pp_rank"):
            self.kind, read = "DeepSpeed engine, ZeRO-3", self._partitioned
        elif state.get("module") is None:
            self.kind, read = "DeepSpeed pipeline", self._pipeline
        elif any(re.match(r"\d+\.|tied_modules\.", key) for key in state["module"]):
            self.kind, read = "DeepSpeed pipeline", self._pipeline_with_experts
        else:
            self.kind, read = "DeepSpeed engine", self._engine
        self.shards: list[Shard] = [read(rank) for rank in range(self.tp)]

    @property
    def state(self) -> Mapping[str, Any]:
        """What the first rank saved."""
        return self.pickles[self._first]

    def state_file(self, stage: int, rank: int) -> Path:
        """The file with the args of one stage's TP rank."""
        if self.is_plain:
            ranks = f"{rank:02d}_{stage:03d}" if self.pp > 1 else f"{rank:02d}"
            return self.folder / f"mp_rank_{ranks}" / self._first.name
        prefix = "zero_pp_rank_0_" if self._first.name.startswith("zero_pp_rank") else ""
        return self.folder / f"{prefix}mp_rank_{stage * self.tp + rank:02d}_model_states.pt"

    def key_of(self, name: str) -> str:
        """From a parameter's name in DeepSpeed's module. A pipeline's names start with a position in it."""
        position, _, rest = name.partition(".")
        if position.isdecimal():
            layer = int(position) - self._first_layer
            if 0 <= layer < self.args.num_layers:
                name = f"layers.{layer}.{rest}"
            else:
                name = f"final_layernorm.{rest}" if rest in ("weight", "bias") else rest
        return _respell(name)

    def _entries(self, path: Path, *keys: str) -> Shard:
        return _entries(self.pickles, path, *keys)

    def expert_entries(self, pickles: Pickles, path: Path) -> Shard:
        return self._by_layer(_entries(pickles, path))

    def _plain(self, rank: int) -> Shard:
        paths = [self.state_file(stage, rank) for stage in range(self.pp)]
        # Virtual stages go round the ranks: every rank's model0, then every rank's model1.
        keys = [key for key in self.pickles[paths[0]] if re.fullmatch(r"model\d*", key)]
        keys.sort(key=lambda key: int(key.removeprefix("model") or 0))
        return _joined([self._entries(path, key) for key in keys for path in paths])

    def _engine(self, rank: int) -> Shard:
        return self._entries(self.folder / f"mp_rank_{rank:02d}_model_states.pt", "module")

    def _pipeline(self, rank: int) -> Shard:
        layer_files = self.folder.glob("layer_*-model_*.pt")
        numbers = sorted({int(path.name.removeprefix("layer_").split("-")[0]) for path in layer_files})
        # The embedding is 01. The layers follow it, or before July 2023 start at 03 and leave a gap before the norm.
        layers = self.args.num_layers
        is_old = layers + 4 in numbers and 2 not in numbers
        self._first_layer, final_norm = (3, layers + 4) if is_old else (2, layers + 2)
        needed = [1, *range(self._first_layer, self._first_layer + layers), final_norm]
        if getattr(self.args, "untie_embeddings_and_output_weights", False):
            needed.append(needed[-1] + 1)
        if len(numbers) < len(needed):
            numbers = sorted({*numbers, *needed})  # so that opening a missing file names it
        stages = []
        for number in numbers:
            entries = self._entries(self.folder / f"layer_{number:02d}-model_{rank:02d}-model_states.pt")
            if "input_layernorm.weight" in entries:
                prefix = "layers.0."
            elif "weight" in entries:
                prefix = "final_layernorm."
            else:
                prefix = ""
            stages.append({prefix + key: entry for key, entry in entries.items()})
        return _joined(stages)

    def _pipeline_with_experts(self, rank: int) -> Shard:
        """It has a file for each stage, and none for each layer."""
        shard: Shard = {}
        for stage in range(self.pp):
            entries = self._by_layer(self._engine(stage * self.tp + rank))
            self.stages |= {int(key.split(".")[1]): stage for key in entries if key.startswith("layers.")}
            shard = entries | shard
        return shard

    def _by_layer(self, entries: Shard) -> Shard:
        return _respelled({self.key_of(key): entry for key, entry in entries.items()})

    def _partitioned(self, rank: int) -> Shard:
        """ZeRO-3 keeps only fp32 weights, in the optimizer's files, each cut into equal parts with padding."""
        name = f"zero_pp_rank_{{}}_mp_rank_{rank:02d}_{{}}_states.pt"
        described = self.folder / name.format(0, "model")
        precision = "bf16_" if any(self.folder.glob("bf16_*_optim_states.pt")) else ""
        first = self.pickles[self.folder / (precision + name.format(0, "optim"))]["optimizer_state_dict"]
        parts = int(torch.tensor(first["partition_count"]).max())
        paths = [self.folder / (precision + name.format(part, "optim")) for part in range(parts)]
        for path in paths:
            self.pickles[path]  # opened now, so that a missing or damaged file is found before any work

        def get(start: int, size: int, shape: torch.Size) -> Tensor:
            pieces = []
            for path in paths:
                offset = 0
                for flat in self.pickles[path]["optimizer_state_dict"]["fp32_flat_groups"]:
                    pieces.append(flat.detach()[max(0, start - offset) : max(0, start + size - offset)])
                    offset += len(flat)
            return torch.cat(pieces)[: shape.numel()].view(shape)

        def get_frozen(key: str, shape: torch.Size) -> Tensor:
            states = [self.pickles[self.folder / name.format(part, "model")] for part in range(parts)]
            pieces = [state["frozen_param_fragments"][key] for state in states]
            return torch.cat(pieces)[: shape.numel()].view(shape).float()

        found, start = {}, 0
        for key, shape in (self.pickles[described].get("frozen_param_shapes") or {}).items():
            found[key] = Entry(described, tuple(shape), partial(get_frozen, key, shape))
            found[key].get()  # which opens the other ranks' files
        for group in self.pickles[described]["param_shapes"]:
            for key, shape in group.items():
                size = math.ceil(shape.numel() / parts)
                found[key] = Entry(described, tuple(shape), partial(get, start, size, shape))
                start += size
        return _respelled(found)


def check_shard(shard: Shard, shapes: Mapping[str, tuple[int, ...]], name: str) -> None:
    if missing := set(shapes) - set(shard):
        raise UsageError(f"{name} lacks {some(missing)}")
    if extra := set(shard) - set(shapes):
        raise UsageError(f"{name} holds {some(extra)}, which a GPT or Llama model has no place for")
    for key, shape in shapes.items():
        if shard[key].shape != shape:
            raise UsageError(
                f"{key} in {shard[key].path} has shape {list(shard[key].shape)}; its args imply {list(shape)}"
            )


def _entries(pickles: Pickles, path: Path, *keys: str) -> Shard:
    """The tensors under `keys` in a file, however deeply nested."""

    def walk(node: object, route: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        if isinstance(node, Tensor):
            yield route, node
        elif isinstance(node, Mapping):
            for key, child in node.items():
                yield from walk(child, (*route, key))

    def get(route: tuple[str, ...]) -> Any:
        return reduce(getitem, (*keys, *route), pickles[path])

    found = {}
    for route, tensor in walk(get(()), ()):
        found[".".join(route)] = Entry(path, tuple(tensor.shape), partial(get, route))
    return _respelled(found)


def _respell(key: str) -> str:
    for pattern, replacement in _SPELLINGS:
        key = re.sub(pattern, replacement, key, count=1)
    return key


def _respelled(entries: Shard) -> Shard:
    respelled = {_respell(key): entry for key, entry in entries.items()}
    return {key: entry for key, entry in respelled.items() if not _NOT_WEIGHTS.search(key)}


def _joined(stages: list[Shard]) -> Shard:
    """Each stage numbers its own layers. A later copy of the tied embedding is dropped."""
    result: Shard = {}
    numbers = count()
    for stage in stages:
        own_layers = sorted({int(key.split(".")[1]) for key in stage if key.startswith("layers.")})
        renumbered = {layer: next(numbers) for layer in own_layers}
        for key, entry in stage.items():
            if key.startswith("layers."):
                _, layer, rest = key.split(".", 2)
                key = f"layers.{renumbered[int(layer)]}.{rest}"
            result.setdefault(key, entry)
    return result
