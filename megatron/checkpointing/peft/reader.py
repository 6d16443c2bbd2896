"""Reads a peft LoRA adapter together with the transformers model that it names."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from megatron.checkpointing import hf_files
from megatron.checkpointing.hf.reader import HuggingFaceCheckpoint, has_weights, locate, open_safetensors
from megatron.checkpointing.peft.layout import CONFIG, WEIGHTS, is_adapter, stored_factors
from megatron.checkpointing.peft.settings import refuse_unsupported, with_adapter
from megatron.checkpointing.pickles import Pickles
from megatron.checkpointing.source import Source, some
from megatron.errors import UsageError
from megatron.families.tensors import Stored, places
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice


class PeftCheckpoint(Source):
    def __init__(self, folder: Path) -> None:
        self.folder, self._pickles = folder, Pickles()
        settings = hf_files.read_json(folder / CONFIG)
        try:
            refuse_unsupported(settings)
            self._base = base = _open_base(folder, settings.get("base_model_name_or_path"))
            self.config = with_adapter(base.config, base.family, settings)
        except UsageError as error:
            raise UsageError(f"{folder / CONFIG}: {error}") from error
        self.format, self.base_name = f"peft adapter of {base.base_name} ({base.family.model_type})", base.base_name
        self.notes = list(base.notes)

        own_files = hf_files.find(folder)
        if hf_files.has_vocabulary(own_files):
            inherited = {name: path for name, path in base.hf_files.items() if name in hf_files.CONFIGS}
            self.hf_files = inherited | own_files | {"config.json": inherited["config.json"]}
        else:
            self.hf_files = base.hf_files
        self.tokenizer = hf_files.stored_tokenizer(None, self.hf_files)

        stored = stored_factors(base.family, self.config)
        self._factors, self._places = self._read_factors(stored), places(stored)

    def _read_factors(self, expected: Mapping[str, Stored]) -> Mapping[str, Tensor]:
        """All at once, since they are small."""
        path = next((self.folder / name for name in WEIGHTS if (self.folder / name).is_file()), None)
        if path is None:
            raise UsageError(f"{self.folder} has no {' or '.join(WEIGHTS)}")
        if path.suffix == ".safetensors":
            with open_safetensors(path) as file:
                factors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        else:
            factors = dict(self._pickles[path])
        if extra := factors.keys() - expected.keys():
            raise UsageError(
                f"{path} holds {some(extra)}; Lockstep has adapters only on the linear layers within the layers, and "
                "only on those that target_modules names. Merge this one with peft's merge_and_unload"
            )
        if missing := expected.keys() - factors.keys():
            raise UsageError(f"{path} lacks {some(missing)}")
        for key, stored in expected.items():
            if factors[key].shape != stored.shape or not factors[key].is_floating_point():
                raise UsageError(
                    f"{key} in {path} is {factors[key].dtype} of shape {list(factors[key].shape)}; with r "
                    f"{self.config.lora_rank} on {self.base_name} it should be floats of shape {list(stored.shape)}"
                )
        return factors

    def verify_weights(self, ranks: Group) -> None:
        self._pickles.verify(ranks)
        self._base.verify_weights(ranks)

    def read(self, part: Slice) -> Tensor:
        place = self._places.get(part.name)
        return self._base.read(part) if place is None else place.read(self._factors[place.key].detach(), part)


def _open_base(folder: Path, name: object) -> HuggingFaceCheckpoint:
    """As in transformers, a model that lies beside the adapter goes before the one that it names."""
    if (folder / "config.json").is_file() and has_weights(folder):
        return HuggingFaceCheckpoint(folder, str(folder.resolve()))
    way_out = "set base_model_name_or_path to the folder or hub name of the model that the adapter was trained on"
    if not name or not isinstance(name, str):
        raise UsageError(f"it names no base model; {way_out}")
    try:
        path, full_name = locate(name)
        if is_adapter(path) or not (path / "config.json").is_file():
            raise UsageError(f"{path} is not a plain transformers model")
        return HuggingFaceCheckpoint(path, full_name)
    except UsageError as error:
        raise UsageError(f"its base model cannot be read ({error}); {way_out}") from error
