"""Reads a transformers model from safetensors or pickled files, sharded or not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpointing import folders, hf_files
from megatron.checkpointing.hf_files import read_json
from megatron.checkpointing.peft import layout as peft
from megatron.checkpointing.pickles import Pickles
from megatron.checkpointing.source import EMBEDDING, Source, logical_tensors, some
from megatron.config import ModelConfig, precision_fields
from megatron.errors import UsageError
from megatron.families import configs, find_family, tensors
from megatron.families.family import Family
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# The files that hold or list the weights, in transformers' order of preference.
_ENTRY_FILES = tuple(name + suffix for name in _WEIGHTS for suffix in ("", ".index.json"))
WEIGHT_FILES = re.compile(r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?")


def has_weights(folder: Path) -> bool:
    return any(WEIGHT_FILES.fullmatch(entry.name) for entry in folder.glob("*"))


def locate(source: str) -> tuple[Path, str]:
    """The path of a folder or of a model on the hub, and a name by which it can be found from anywhere."""
    path = Path(source).expanduser()
    return (path, str(path.resolve())) if path.exists() else (download(source), source)


def download(name: str) -> Path:
    """The folder in the hub's cache, with the config, the tokenizer and one copy of the weights."""
    from huggingface_hub import utils  # slow to import

    try:
        utils.validate_repo_id(name)
    except ValueError as error:
        raise UsageError(f"{name} does not exist; give a checkpoint's folder, or a hub name as OWNER/MODEL") from error

    try:
        return _fetch_model(name)
    except UsageError:
        raise
    except Exception as error:  # from the network or the hub
        cached = _cached_by_transformers(name)
        if cached:
            return cached
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"{name} is not a folder, and the Hugging Face hub does not give it: {cause}") from error


def _fetch_model(name: str) -> Path:
    """File by file, as transformers does. `snapshot_download` needs a listing that mirrors of the hub may not serve."""
    from huggingface_hub import hf_hub_download, model_info, utils

    listed = [file.rfilename for file in model_info(name).siblings or ()]

    def fetch(*patterns: str) -> list[str]:
        return [hf_hub_download(name, file) for file in utils.filter_repo_objects(listed, allow_patterns=[*patterns])]

    if peft.CONFIG in listed and "config.json" not in listed:
        weights = [file for file in peft.WEIGHTS if file in listed]
        fetch(*weights[:1], *hf_files.CONFIGS, *hf_files.TOKENIZER_FILES)
        return Path(hf_hub_download(name, peft.CONFIG)).parent
    folder = Path(hf_hub_download(name, "config.json")).parent
    read_config(folder)  # before gigabytes are fetched for a model that would be refused
    fetch(*hf_files.CONFIGS, *hf_files.TOKENIZER_FILES)
    for file in _WEIGHTS:
        if file in listed or f"{file}.index.json" in listed:
            stem, suffix = file.split(".")
            fetch(file, f"{file}.index.json", f"{stem}-*.{suffix}")
            break
    return folder


def _cached_by_transformers(name: str) -> Path | None:
    """The model's folder, if transformers could load it offline. It fetches fewer files than `download` asks for."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files  # slow to import

    for file in (*_ENTRY_FILES, *peft.WEIGHTS):
        with suppress(OSError):
            path = cached_file(name, file, local_files_only=True)
            if file.endswith(".json"):
                get_checkpoint_shard_files(name, path, local_files_only=True)
            return Path(path).parent
    return None


def read_config(folder: Path) -> tuple[Family, ModelConfig]:
    settings = read_json(folder / "config.json")
    try:
        theirs = configs.parse(settings)
        return find_family(theirs.model_type), configs.read_config(theirs)
    except UsageError as error:
        raise UsageError(f"{folder / 'config.json'}: {error}") from error


class HuggingFaceCheckpoint(Source):
    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.family, self.config = read_config(folder)
        self.base_name = name
        self.folder, self.format, self.notes = folder, f"Hugging Face ({self.family.model_type})", []
        self.hf_files = hf_files.find(folder)
        self.tokenizer = hf_files.stored_tokenizer(None, self.hf_files)
        self._pickles = Pickles()
        self._found = self._index()
        self._settle_tie()

        for setting in configs.untrainable_settings(read_json(folder / "config.json")):
            self.notes.append(f"Lockstep does not have {setting}, which acts only in training")

        stored = self._expected_tensors()
        self._check(stored)
        self._places = tensors.places(stored)
        dtype = self.read(Slice(EMBEDDING, (1, self.config.hidden_size), 0, range(1))).dtype
        self.config = replace(self.config, **precision_fields(dtype))

    def _files(self) -> list[Path]:
        present = [name for name in _ENTRY_FILES if (self.folder / name).is_file()]
        named = read_json(self.folder / "config.json").get("transformers_weights")
        if named and named not in present:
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
        family = self.family
        for path in self._files():
            if path.suffix == ".safetensors":
                with open_safetensors(path) as file:
                    keys = file.keys()
            else:
                keys = self._pickles[path]
            for key in keys:
                if key == family.saved_head_key:
                    full_key = family.head_key
                elif key.startswith((family.prefix, f"{family.head}.")):
                    full_key = key
                else:  # a base model is saved without the prefix
                    full_key = family.prefix + key
                if not full_key.endswith(family.buffers):
                    found[full_key] = path, key
        return found

    def _settle_tie(self) -> None:
        """A tied model may be saved with its head too. If that differs from the embedding, the model is not tied."""
        head = self.family.head_key
        if self.config.untie_embeddings_and_output_weights or head not in self._found:
            return
        embedding = tensors.stored_key(self.family, logical_tensors(self.config)[EMBEDDING])
        self._found.setdefault(embedding, self._found[head])
        if self._are_equal(embedding, head):
            del self._found[head]
        else:
            self.config = replace(self.config, untie_embeddings_and_output_weights=True)
            self.notes.append("config.json ties the output layer to the embeddings, but they differ, so both are kept")

    def _are_equal(self, key: str, other: str) -> bool:
        """Compares a block of rows at a time, to bound the memory."""
        if self._shape(key) != self._shape(other):
            return False
        blocks = [(slice(start, start + 4096),) for start in range(0, self._shape(key)[0], 4096)]
        return all(torch.equal(self._get(key, block), self._get(other, block)) for block in blocks)

    def _expected_tensors(self) -> dict[str, tensors.Stored]:
        """Files hold one tensor for each expert, or stack a layer's experts as a model in memory does."""
        logical, head_size = logical_tensors(self.config).values(), self.config.kv_channels
        forms = (tensors.stored_tensors(form, logical, head_size) for form in (self.family, self.family.as_loaded))
        return max(forms, key=lambda stored: len(stored.keys() & self._found.keys()))

    def _check(self, stored: dict[str, tensors.Stored]) -> None:
        if missing := set(stored) - set(self._found):
            raise UsageError(f"{self.folder} lacks {some(missing)}")
        if extra := set(self._found) - set(stored):
            raise UsageError(f"{self.folder} holds {some(extra)}, which the model of its config.json has no place for")
        for key, expected in stored.items():
            shape = self._shape(key)
            if shape != expected.shape:
                raise UsageError(
                    f"{key} in {self._found[key][0]} has shape {list(shape)}; it should be {list(expected.shape)}"
                )

    def _shape(self, key: str) -> tuple[int, ...]:
        path, own_key = self._found[key]
        if path.suffix != ".safetensors":
            return tuple(self._pickles[path][own_key].shape)
        with open_safetensors(path) as file:
            return tuple(file.get_slice(own_key).get_shape())

    def _get(self, key: str, index: tuple[slice, ...]) -> Tensor:
        path, own_key = self._found[key]
        if path.suffix == ".safetensors":
            with open_safetensors(path) as file:
                return file.get_slice(own_key)[index]
        values = self._pickles[path][own_key].detach()[index].clone()
        self._pickles.count(values.nbytes)
        return values

    def verify_weights(self, ranks: Group) -> None:
        self._pickles.verify(ranks)

    def read(self, part: Slice) -> Tensor:
        place = self._places[part.name]
        values = place.to_logical(self._get(place.key, place.region(part)), part)
        if not values.is_floating_point() or values.itemsize < 2:
            raise UsageError(f"{place.key} is stored as {values.dtype}; quantized weights are not supported")
        return values


@contextmanager
def open_safetensors(path: Path) -> Iterator[safe_open]:
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        folders.refuse_pointer(path)
        raise UsageError(f"{path} is truncated or damaged; copy it again ({error})") from error
