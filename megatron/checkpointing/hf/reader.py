"""Reads a transformers model from safetensors or pickled files, sharded or not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.hf import configs, names
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.pickles import Pickles
from megatron.checkpointing.source import EMBEDDING, Source, logical_tensors, some
from megatron.config import precision_fields
from megatron.errors import UsageError
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
WEIGHT_FILES = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")


def download(name: str) -> Path:
    """The folder in the hub's cache, with the config, the tokenizer and one copy of the weights."""
    from huggingface_hub import snapshot_download, utils  # slow to import

    try:
        utils.validate_repo_id(name)
    except ValueError as error:
        raise UsageError(f"{name} does not exist; give a checkpoint's folder, or a hub name as OWNER/MODEL") from error

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:  # from the network or the hub
            if cached := _cached_by_transformers(name):
                return cached
            cause = str(error).strip().splitlines()[0]
            raise UsageError(f"{name} is not a folder, and the Hugging Face hub does not give it: {cause}") from error

    folder = fetch(*hf_files.CONFIGS, *hf_files.TOKENIZER_FILES)
    _read_config(folder)  # before gigabytes are fetched for a model that would be refused
    for file in _WEIGHTS:
        stem, suffix = file.split(".")
        if any(fetch(file, f"{file}.index.json", f"{stem}-*.{suffix}").glob(f"{file}*")):
            break
    return folder


def _cached_by_transformers(name: str) -> Path | None:
    """The model's folder, if transformers could load it offline. It fetches fewer files than `download` asks for."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files  # slow to import

    for file in (each for weights in _WEIGHTS for each in (weights, f"{weights}.index.json")):
        with suppress(OSError):
            path = cached_file(name, file, local_files_only=True)
            if file.endswith(".json"):
                get_checkpoint_shard_files(name, path, local_files_only=True)
            return Path(path).parent
    return None


def _read_config(folder: Path) -> tuple[str, Any]:
    settings = read_json(folder / "config.json")
    try:
        return settings.get("model_type", ""), configs.to_ours(configs.parse(settings))
    except UsageError as error:
        raise UsageError(f"{folder / 'config.json'}: {error}") from error


class HuggingFaceCheckpoint(Source):
    def __init__(self, folder: Path) -> None:
        self._family, self.config = _read_config(folder)
        self.folder, self.format, self.notes = folder, f"Hugging Face ({self._family})", []
        self.hf_files = hf_files.find(folder)
        self.tokenizer = hf_files.stored_tokenizer(None, self.hf_files)
        self._pickles = Pickles()
        self._found = self._index()
        self._settle_tie()

        stored = names.stored_tensors(self._family, logical_tensors(self.config))
        self._check(stored)
        self._places = {}  # a logical tensor's key, its first row there, and whether that is transposed
        for key, (parts, transposed) in stored.items():
            for index, part in enumerate(parts):
                self._places[part.name] = key, sum(before.shape[0] for before in parts[:index]), transposed
        dtype = self.read(Slice(EMBEDDING, (1, self.config.hidden_size), 0, range(1))).dtype
        self.config = replace(self.config, **precision_fields(dtype))

    def _files(self) -> list[Path]:
        present = [file for name in _WEIGHTS for file in (name, f"{name}.index.json") if (self.folder / file).is_file()]
        if (named := read_json(self.folder / "config.json").get("transformers_weights")) and named not in present:
            raise UsageError(
                f"{self.folder / 'config.json'}: transformers_weights {named!r} is not supported; rename that file "
                "to model.safetensors (an index to model.safetensors.index.json) and remove the setting"
            )
        if not present:
            raise UsageError(f"{self.folder} has no {' or '.join(_WEIGHTS)}, and no index of their shards")
        path = self.folder / (named or present[0])
        if path.suffix != ".json":
            return [path]
        files = read_json(path).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise UsageError(f"{path} has no weight_map from tensors to their files; copy it again")
        return sorted({self.folder / file for file in files.values()})

    def _index(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and its key there, under the key that it has in a model with a head."""
        found: dict[str, tuple[Path, str]] = {}
        prefix = names.prefix(self._family)
        for path in self._files():
            if path.suffix == ".safetensors":
                with _safetensors(path) as file:
                    keys = file.keys()
            else:
                keys = self._pickles[path]
            found |= {key if key.startswith((prefix, "lm_head.")) else prefix + key: (path, key) for key in keys}
        return {key: place for key, place in found.items() if not names.BUFFERS.fullmatch(key)}

    def _settle_tie(self) -> None:
        if self.config.untie_embeddings_and_output_weights or names.HEAD not in self._found:
            return
        (key,) = names.stored_tensors(self._family, {EMBEDDING: logical_tensors(self.config)[EMBEDDING]})
        self._found.setdefault(key, self._found[names.HEAD])
        blocks = (slice(start, start + 4096) for start in range(0, self._shape(key)[0], 4096))
        if self._shape(key) == self._shape(names.HEAD) and all(
            torch.equal(self._get(key, (rows,)), self._get(names.HEAD, (rows,))) for rows in blocks
        ):
            del self._found[names.HEAD]
        else:
            self.config = replace(self.config, untie_embeddings_and_output_weights=True)
            self.notes.append("config.json ties the output layer to the embeddings, but they differ, so both are kept")

    def _check(self, stored: dict[str, names.Stored]) -> None:
        if missing := set(stored) - set(self._found):
            raise UsageError(f"{self.folder} lacks {some(missing)}")
        if extra := set(self._found) - set(stored):
            raise UsageError(f"{self.folder} holds {some(extra)}, which the model of its config.json has no place for")
        for key, expected in stored.items():
            if (shape := self._shape(key)) != expected.shape:
                raise UsageError(
                    f"{key} in {self._found[key][0]} has shape {list(shape)}; it should be {list(expected.shape)}"
                )

    def _shape(self, key: str) -> tuple[int, ...]:
        path, own_key = self._found[key]
        if path.suffix != ".safetensors":
            return tuple(self._pickles[path][own_key].shape)
        with _safetensors(path) as file:
            return tuple(file.get_slice(own_key).get_shape())

    def _get(self, key: str, index: tuple[slice, ...]) -> Tensor:
        path, own_key = self._found[key]
        if path.suffix == ".safetensors":
            with _safetensors(path) as file:
                return file.get_slice(own_key)[index]
        values = self._pickles[path][own_key].detach()[index].clone()
        self._pickles.count(values.nbytes)
        return values

    def verify_weights(self, ranks: Group) -> None:
        self._pickles.verify(ranks)

    def read(self, part: Slice) -> Tensor:
        key, first_row, transposed = self._places[part.name]
        index = [slice(0, size) for size in part.shape]
        index[part.dim] = slice(part.span.start, part.span.stop)
        index[0] = slice(index[0].start + first_row, index[0].stop + first_row)
        values = self._get(key, tuple(index[::-1])).T if transposed else self._get(key, tuple(index))
        if not values.is_floating_point() or values.itemsize < 2:
            raise UsageError(f"{key} is stored as {values.dtype}; quantized weights are not supported")
        return values


@contextmanager
def _safetensors(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        folders.refuse_pointer(path)
        raise UsageError(f"{path} is truncated or damaged; copy it again ({error})") from error
