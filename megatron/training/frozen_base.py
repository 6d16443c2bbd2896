"""Where the frozen weights of a LoRA run have been saved, so that they are not written again."""

import json
from contextlib import suppress
from pathlib import Path

from megatron.checkpointing.native import MANIFEST, BaseFiles, NativeCheckpoint
from megatron.checkpointing.source import Source
from megatron.config import ModelConfig


class FrozenBase:
    def __init__(self, start: Source | None, model: ModelConfig) -> None:
        self.name = start.base_name if start else None  # of the model onto which peft can load the adapter
        self.folder: Path | None = None  # of a checkpoint that holds the base as the model now has it
        if isinstance(start, NativeCheckpoint):
            stored = start.config
            if (stored.params_dtype, stored.vocab_size) == (model.params_dtype, model.vocab_size):
                self.folder = start.folder

    def saved_files(self, names: set[str]) -> BaseFiles | None:
        """None if the tensors with these names must be written: at first, and if the last save has been removed."""
        if self.folder:
            with suppress(OSError, ValueError):
                base = BaseFiles.of(self.folder, json.loads((self.folder / MANIFEST).read_bytes()))
                if base.tensors.keys() == names and base.are_there():
                    return base
        return None
