"""What every checkpoint is to the rest of Lockstep, whatever its format: a config, and slices of logical tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.config import ModelConfig
from megatron.config.run import TokenizerConfig
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.group import Group
from megatron.parallel.initialization import UNINITIALIZED
from megatron.parallel.slices import Reader, Slice, parameter_layouts

EMBEDDING = "word_embeddings.weight"
WEIGHTS = "weights"  # the kind of tensor that every checkpoint has
MASTER = "master"  # fp32 weights, when the model's are in half precision
SMALLEST_FILE = 2**26
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Source(ABC):
    """Opening one checks that every tensor is there, with its shape, and that nothing else is."""

    format: str
    folder: Path
    config: ModelConfig  # with the dtype of the stored weights
    notes: list[str]  # what a user should know about how it was read
    tokenizer: TokenizerConfig | None = None
    hf_files: Mapping[str, Path] = {}  # the tokenizer's files and transformers' configs, by name
    own_tensors: tuple[str, ...] = ()  # the names of those that a script added to the model that `config` describes
    rotary_fault: str | None = None  # how the rotary that the weights were trained under was wrong
    base_name: str | None = None  # the hub name or folder of a transformers model that has these weights, adapter aside
    iteration: int = 0
    training: Mapping[str, Any] | None = None  # where its run stands, as a manifest has it; None if it has only weights
    dropout_seed: int | None = None

    @abstractmethod
    def read(self, part: Slice) -> Tensor:
        """In its stored dtype. Little but the slice is read."""

    def verify_weights(self, ranks: Group) -> None:  # noqa: B027
        """Compare the files with their checksums, where the format has any."""

    def verify_all_weights(self) -> None:
        """In one process, and with the files that `verify_weights` leaves until they are read."""
        self.verify_weights(Group())

    def read_exact(self, part: Slice) -> Tensor:
        """From the fp32 copy, where a run in half precision has kept one."""
        return self.read(part)

    def verify_exact_weights(self, ranks: Group) -> None:
        self.verify_weights(ranks)

    def optimizer_state(self) -> Mapping[str, Any] | None:
        """The optimizer's name, step count and loss scaler. A state that is there but cannot be used is an error."""
        return None

    def moments(self) -> Mapping[str, Collection[str]]:
        """For each kind of the optimizer's tensors, the logical tensors that have it."""
        return {}

    def reader(self, kind: str) -> Reader:
        """Of `MASTER`, or one of the `moments`. Where there is no master, the weights are exact and serve for it."""
        return self.read_exact

    def verify_state(self, ranks: Group) -> None:
        """Check the weights, and all that `reader` gives."""
        self.verify_exact_weights(ranks)


def logical_tensors(config: ModelConfig) -> dict[str, Slice]:
    """Every weight of the model, whole, in the model's order. The model itself is the description."""
    with torch.device("meta"):
        model = GPTModel(config, mesh=Mesh.single(), initializer=UNINITIALIZED)
    return {part.name: part for _, layout in parameter_layouts(model) for part in layout.slices}


def file_bytes(config: ModelConfig) -> int:
    """How much a conversion gathers before it writes a file: one layer, unless that would make the files tiny."""
    layer = [part for name, part in logical_tensors(config).items() if name.startswith("layers.0.")]
    return max(SMALLEST_FILE, sum(torch.Size(part.shape).numel() for part in layer) * config.params_dtype.itemsize)


def differences(config: ModelConfig, other: ModelConfig) -> dict[str, tuple[object, object]]:
    ours, theirs = config.architecture, other.architecture
    return {name: (ours[name], theirs[name]) for name in ours if name in theirs and ours[name] != theirs[name]}


def lost_in_export(config: ModelConfig, read_back: ModelConfig) -> dict[str, tuple[object, object]]:
    """Exporters read back the config that they wrote, so a field that they cannot express is found without a list."""
    ours, theirs = config.architecture, read_back.architecture
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def some(names: Iterable[str]) -> str:
    """The first few, for a message."""
    listed = sorted(names)
    shown = ", ".join(listed[:4])
    return f"{shown} and {len(listed) - 4} more" if len(listed) > 4 else shown
