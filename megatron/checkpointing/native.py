"""The native checkpoint: slices of logical tensors in safetensors files, and a manifest. See docs/checkpoints.md."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.checksums import check_file, check_seal, file_record, sealed
from megatron.checkpointing.source import MASTER, WEIGHTS, Source, logical_tensors, some
from megatron.config import EXECUTION_FIELDS, ModelConfig
from megatron.config.experts import EXPERT_FIELDS
from megatron.config.lora import NO_ADAPTER
from megatron.config.run import TokenizerConfig
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.slices import OWN_PREFIX, Reader, Slice

FORMAT_VERSION = 4  # the newest. A checkpoint is written in the oldest format that can hold it.
MANIFEST = "manifest.json"
BASE = "base"  # the frozen weights under an adapter: of the kind WEIGHTS, but in files that a run's saves share
BUFFER_BYTES = 2**29  # a rank writes a file once it holds this much, of all kinds together

# By one rank: the record of each file, and the kind, slice and file of each tensor.
_Written = tuple[dict[str, Any], list[tuple[str, Slice, str]]]


class BaseFiles(NamedTuple):
    """The files in which a checkpoint keeps its frozen base, and what its manifest says of them."""

    folder: Path
    files: dict[str, Any]
    tensors: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, manifest: Mapping[str, Any]) -> "BaseFiles":
        files = {name: record for name, record in manifest["files"].items() if name.startswith(f"{BASE}-")}
        weights = manifest["tensors"][WEIGHTS]
        tensors = {name: entry for name, entry in weights.items() if entry["slices"][0]["file"] in files}
        return cls(folder, files, tensors)

    def are_there(self) -> bool:
        sizes = {self.folder / name: record["bytes"] for name, record in self.files.items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())

    def link_into(self, folder: Path) -> None:
        """With hard links each save is whole by itself, and the disk holds the base once."""
        for name in self.files:
            try:
                (folder / name).hardlink_to((self.folder / name).resolve())
            except OSError:  # another file system, or one without hard links
                shutil.copyfile(self.folder / name, folder / name)
                folders.sync(folder / name)


def save(
    root: Path,
    iteration: int,
    config: ModelConfig,
    tensors: Iterable[tuple[str, Slice, Tensor]],
    state: Mapping[str, Any],
    ranks: Group,
    files: hf_files.Files | None = None,
    file_bytes: int = BUFFER_BYTES,
    *,
    keep: int | None = None,
    base: BaseFiles | None = None,
) -> Path:
    """Every rank calls this with the (kind, slice, values) that it is to write. Each element comes from one rank.

    Rank 0 may give an earlier save's `base`, whose tensors no rank then gives.
    """
    with folders.new_iteration(root, iteration, ranks) as draft:
        writer = _Writer(draft, ranks.rank, file_bytes)
        for kind, part, tensor in tensors:
            writer.add(kind, part, tensor)
            del tensor  # or it would live on while the next one is collected
        with folders.together(ranks, f"cannot save to {root}"):
            writer.close()
        written = ranks.gather_objects((writer.files, writer.entries))
        with folders.together(ranks, f"cannot save to {root}"):
            if ranks.rank == 0:
                _write_manifest(draft, iteration, config, state, written, files or {}, base)
    with folders.together(ranks, f"cannot remove an old checkpoint from {root}"):
        if keep and ranks.rank == 0:
            folders.remove_old(root, iteration, keep)
    return folders.iteration_folder(root, iteration)


def _write_manifest(
    draft: Path,
    iteration: int,
    config: ModelConfig,
    state: Mapping[str, Any],
    written: list[_Written],
    tokenizer_files: hf_files.Files,
    base: BaseFiles | None,
) -> None:
    index = _index(written)
    if base:
        base.link_into(draft)
        index["files"] |= base.files
        index["tensors"][WEIGHTS] |= base.tensors
    left_out = (*EXECUTION_FIELDS, *(() if config.lora_rank else NO_ADAPTER))
    left_out += () if config.has_experts else EXPERT_FIELDS
    for name in index["files"]:
        if not (draft / name).is_file():
            raise UsageError(f"{draft / name} has vanished; is another job saving there?")
    hf_files.write(draft / hf_files.FOLDER, tokenizer_files)
    manifest = {
        "format_version": _oldest_format(config, index["tensors"]),
        "iteration": iteration,
        "model": {name: value for name, value in asdict(config).items() if name not in left_out},
        **state,
        **index,
        "companions": {name: file_record(draft / hf_files.FOLDER / name) for name in tokenizer_files},
    }
    (draft / MANIFEST).write_bytes(sealed(manifest))
    for path in (draft / MANIFEST, *(draft / hf_files.FOLDER).rglob("*")):
        folders.sync(path)


def _oldest_format(config: ModelConfig, tensors: Mapping[str, Mapping[str, Any]]) -> int:
    """Format 1 has each of the model's tensors in every kind, and no others. 3 adds adapters, and 4 experts."""
    if config.has_experts:
        return 4
    if config.lora_rank:
        return 3
    weights = tensors.get(WEIGHTS, {})
    has_own = any(name.startswith(OWN_PREFIX) for name in weights)
    has_frozen = any(weights.keys() - entries.keys() for entries in tensors.values())
    return 2 if has_own or has_frozen else 1


class _Writer:
    """It holds a failure back until `close`, since the other ranks are still gathering tensors with this one."""

    def __init__(self, folder: Path, rank: int, file_bytes: int) -> None:
        self.folder, self.rank, self.file_bytes = folder, rank, file_bytes
        self.files: dict[str, dict[str, Any]] = {}
        self.entries: list[tuple[str, Slice, str]] = []
        self._pending: dict[str, dict[Slice, Tensor]] = {}
        self._pending_bytes = Counter[str]()
        self._failure: UsageError | None = None

    def add(self, kind: str, part: Slice, tensor: Tensor) -> None:
        if self._failure:
            return
        pending = self._pending.setdefault(kind, {})
        pending[part] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._pending_bytes[kind] += tensor.nbytes
        try:
            while self._pending and self._pending_bytes.total() >= self.file_bytes:
                self._flush(max(self._pending, key=self._pending_bytes.__getitem__))
        except UsageError as error:
            self._failure = error

    def close(self) -> None:
        if self._failure:
            raise self._failure
        for kind in list(self._pending):
            self._flush(kind)

    def _flush(self, kind: str) -> None:
        pending = self._pending.pop(kind)
        del self._pending_bytes[kind]
        path = self.folder / f"{kind}-{self.rank:05d}-{len(self.files):03d}.safetensors"
        folders.save_tensors({part.name: tensor for part, tensor in pending.items()}, path)
        self.files[path.name] = file_record(path)
        self.entries += [(WEIGHTS if kind == BASE else kind, part, path.name) for part in pending]


def _index(written: list[_Written]) -> dict[str, Any]:
    files: dict[str, Any] = {}
    tensors: dict[str, dict[str, Any]] = {}
    for rank_files, entries in written:
        files |= rank_files
        for kind, part, file in entries:
            entry = tensors.setdefault(kind, {}).setdefault(part.name, {"shape": part.shape, "dim": part.dim})
            entry.setdefault("slices", []).append({"file": file, "start": part.span.start, "stop": part.span.stop})
    return {"files": files, "tensors": tensors}


def _covers(slices: Iterable[Mapping[str, Any]], length: int) -> bool:
    """Whether the slices lie end to end from 0 to `length`."""
    end = 0
    for start, stop in sorted((part["start"], part["stop"]) for part in slices):
        if start != end:
            return False
        end = stop
    return end == length


class NativeCheckpoint(Source):
    """One saved iteration."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if not path.is_file():
            problem = f"has no {MANIFEST}, so it is not a native checkpoint" if folder.is_dir() else "does not exist"
            raise UsageError(f"{folder} {problem}")
        try:
            content = path.read_bytes()
            self.manifest: dict[str, Any] = json.loads(content)
            check_seal(content, self.manifest)
            version = self.manifest["format_version"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise UsageError(
                    f"it has format {version!r} and this release reads up to {FORMAT_VERSION}; upgrade Lockstep"
                )
            self.iteration = self.manifest["iteration"]
            self.config = ModelConfig(**self.manifest["model"])
            self.files: dict[str, Any] = self.manifest["files"]
            self.tensors: dict[str, dict[str, Any]] = self.manifest["tensors"]
            if version > 1:
                self.own_tensors = tuple(name for name in self.tensors[WEIGHTS] if name.startswith(OWN_PREFIX))
            self._check_names()
            self._check_slices()
            self._check_model(version)
            self.format = f"native (format {version}, iteration {self.iteration})"
            self.notes = []
            self.hf_files = hf_files.find(folder / hf_files.FOLDER)
            self.rotary_fault = self.manifest.get("rotary_fault")
            self.training = self.manifest.get("training")
            self.dropout_seed = (self.manifest.get("random") or {}).get("dropout_seed")
            self.base_name = self.manifest.get("base_model")
            recorded = self.manifest.get("tokenizer")
            self.tokenizer = hf_files.stored_tokenizer(recorded and TokenizerConfig(**recorded), self.hf_files)
        except (OSError, RuntimeError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"cannot read {path}: {cause}") from error
        for name, expected in self.manifest["companions"].items():
            check_file(folder / hf_files.FOLDER / name, expected)

    @classmethod
    def find(cls, path: Path) -> "NativeCheckpoint":
        """`path` is an iteration's folder, or a run's folder and then its latest iteration."""
        return cls(folders.latest_folder(path) or path)

    def _check_names(self) -> None:
        for name in (*self.files, *self.manifest["companions"]):
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise UsageError(f"it names the file {name!r}, which lies outside the checkpoint's folder")

    def _check_slices(self) -> None:
        """They make up their tensors, and their files have room for them. `verify` names a missing or short file."""
        elements = Counter[str]()
        for kind, entries in self.tensors.items():
            for name, entry in entries.items():
                shape, dim = entry["shape"], entry["dim"]
                if unlisted := {part["file"] for part in entry["slices"]} - set(self.files):
                    raise UsageError(f"{name} ({kind}) lies in {some(unlisted)}, which is none of the folder's files")
                if not _covers(entry["slices"], shape[dim]):
                    raise UsageError(f"the slices of {name} ({kind}) do not make up the whole tensor")
                row_size = math.prod(shape) // max(1, shape[dim])
                for part in entry["slices"]:
                    elements[part["file"]] += row_size * (part["stop"] - part["start"])
        smallest_value = 1 if self.own_tensors else 2  # bytes; a user's buffer may hold booleans
        for name, count in elements.items():
            if smallest_value * count > self.files[name]["bytes"]:
                raise UsageError(f"it claims {count} values in {name}, which has {self.files[name]['bytes']} bytes")

    def _check_model(self, version: int) -> None:
        # Even describing the model takes memory for each layer and head.
        layers, heads = self.config.num_layers, self.config.num_attention_heads
        if layers > len(self.tensors[WEIGHTS]) or heads > sum(path.stat().st_size for path in self.folder.iterdir()):
            raise UsageError(f"it claims {layers} layers of {heads} heads, more than its files can hold")
        if (experts := sum(self.config.experts_by_layer or ())) > len(self.tensors[WEIGHTS]):
            raise UsageError(f"it claims {experts} experts, more than it has tensors")
        logical, weights = logical_tensors(self.config), self.tensors[WEIGHTS]
        expected = {name: (part.shape, part.dim) for name, part in logical.items()}
        expected |= {name: (tuple(weights[name]["shape"]), weights[name]["dim"]) for name in self.own_tensors}
        for kind, entries in self.tensors.items():
            # A frozen tensor has only its weights, and a user's module may have replaced one of the model's.
            needs_all = version == 1 or (kind == WEIGHTS and not self.own_tensors)
            missing = logical.keys() - entries.keys()
            if missing and needs_all:
                raise UsageError(f"it has no {some(missing)} ({kind})")
            for name, entry in entries.items():
                if (tuple(entry["shape"]), entry["dim"]) != expected.get(name):
                    raise UsageError(f"its model has no {name} ({kind}) of shape {entry['shape']}")

    def verify(self, kinds: Iterable[str], ranks: Group, shows_progress: bool = False) -> None:
        """Check the files that hold these kinds against their checksums. The ranks share the work."""
        names = {part["file"] for kind in kinds for entry in self.tensors[kind].values() for part in entry["slices"]}
        own_share = sorted(names)[ranks.rank :: ranks.size]
        with folders.together(ranks, "the checkpoint is damaged; restore the file or load an earlier iteration"):
            for name in tqdm(own_share, "checking", unit="file", disable=not shows_progress):
                check_file(self.folder / name, self.files[name])

    def verify_weights(self, ranks: Group) -> None:
        self.verify([WEIGHTS], ranks)

    def verify_exact_weights(self, ranks: Group) -> None:
        self.verify([kind for kind in (WEIGHTS, MASTER) if kind in self.tensors], ranks)

    def verify_state(self, ranks: Group) -> None:
        self.verify(self.tensors, ranks)

    def optimizer_state(self) -> Mapping[str, Any] | None:
        return (self.manifest.get("script") or self.training or {}).get("optimizer")

    def moments(self) -> Mapping[str, Collection[str]]:
        return {kind: entries.keys() for kind, entries in self.tensors.items() if kind not in (WEIGHTS, MASTER)}

    def stored_weights(self) -> dict[str, Slice]:
        """Each tensor of the saved model, whole. A user's own come last."""
        weights = self.tensors[WEIGHTS]
        described = {name: part for name, part in logical_tensors(self.config).items() if name in weights}
        return described | {name: Slice.whole(name, *weights[name]["shape"]) for name in self.own_tensors}

    def read(self, part: Slice) -> Tensor:
        return self._read(WEIGHTS, part)

    def read_exact(self, part: Slice) -> Tensor:
        return self._read(MASTER, part)

    def reader(self, kind: str) -> Reader:
        return partial(self._read, kind)

    def _read(self, kind: str, wanted: Slice) -> Tensor:
        if kind == MASTER and wanted.name not in self.tensors.get(MASTER, {}):
            kind = WEIGHTS
        entry = self.tensors[kind].get(wanted.name)
        if entry is None or (tuple(entry["shape"]), entry["dim"]) != (wanted.shape, wanted.dim):
            raise UsageError(f"{self.folder} has no {wanted.name} ({kind}) of shape {list(wanted.shape)}")
        pieces = []
        for stored in sorted(entry["slices"], key=lambda stored: stored["start"]):
            start, stop = max(stored["start"], wanted.span.start), min(stored["stop"], wanted.span.stop)
            if start < stop:
                index = [slice(None)] * len(wanted.shape)
                index[wanted.dim] = slice(start - stored["start"], stop - stored["start"])
                with safe_open(self.folder / stored["file"], "pt") as file:
                    pieces.append(file.get_slice(wanted.name)[tuple(index)])
        return torch.cat(pieces, wanted.dim)
