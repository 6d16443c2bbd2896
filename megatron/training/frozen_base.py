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
        self._loaded: BaseFiles | None = None
        if isinstance(start, NativeCheckpoint):
            stored = start.config
            if (stored.params_dtype, stored.vocab_size) == (model.params_dtype, model.vocab_size):
                self.folder, self._loaded = start.folder, BaseFiles.of(start.folder, start.manifest)

    def saved_files(self, names: set[str]) -> BaseFiles | None:
        """None if the tensors with these names must be written: at first, and if the last save has been removed."""
        if self.folder:
            with suppress(OSError, ValueError):
                base = BaseFiles.of(self.folder, json.loads((self.folder / MANIFEST).read_bytes()))
                if base.tensors.keys() == names and base.are_there() and not self._is_replaced(base):
                    return base
        return None

    def _is_replaced(self, base: BaseFiles) -> bool:
        """The folder that the run loaded is not locked, so by now another run may have saved other weights there."""
        loaded = self._loaded
        return loaded is not None and base.folder == loaded.folder and base.files != loaded.files
