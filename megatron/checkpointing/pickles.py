"""Opens torch's pickled files without running anything in them, and without reading their tensors yet."""

import argparse
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from megatron.checkpointing import folders
from megatron.errors import UsageError
from megatron.parallel.group import Group

_RELOAD_BYTES = 2**26


class _StandIn:
    """Takes the place of an object whose code is not to run. Unpickling gives it that object's attributes."""

    def __init__(self, *values: Any) -> None:
        pass


_STAND_INS = (
    "megatron.core.enums.ModelType",
    "megatron.model.enums.ModelType",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "deepspeed.runtime.data_pipeline.curriculum_scheduler.CurriculumScheduler",
)
_reconstruct = np.empty(0).__reduce__()[0]
_ALLOWED: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.dtypes.UInt32DType": np.dtypes.UInt32DType,  # of the random state
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    **dict.fromkeys(_STAND_INS, _StandIn),
}


def load(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    is_mappable = zipfile.is_zipfile(path)  # files from before torch 1.6 are not
    try:
        with torch.serialization.safe_globals([(value, name) for name, value in _ALLOWED.items()]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
    except Exception as error:  # damaged bytes raise many kinds
        folders.refuse_pointer(path)
        verify(path)
        if isinstance(error, pickle.UnpicklingError) and is_mappable:
            names = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - set(_ALLOWED)
            raise UsageError(
                f"{path} holds {', '.join(sorted(names)) or 'an object'}, which loading could run as code; "
                "if you trust the file, load it with torch.load, delete that object and save it again"
            ) from error
        raise UsageError(f"{path} is truncated or damaged; copy it again") from error


def verify(path: Path) -> None:
    """torch records a CRC for each tensor and never checks it. Files from before torch 1.6 have none."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if not member.CRC:  # torch can be told to record zeros instead
                    continue
                with archive.open(member) as file:
                    while file.read(2**22):
                        pass
    except Exception as error:  # as in `load`
        raise UsageError(f"{path} is truncated or damaged; copy it again ({error})") from error


class Pickles:
    """Keeps files open, but not for long: every page read through a mapping stays resident until that is closed."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._paths: set[Path] = set()
        self._bytes = 0

    def __getitem__(self, path: Path) -> Any:
        if path not in self._open:
            self._open[path] = load(path)
            self._paths.add(path)
        return self._open[path]

    def verify(self, ranks: Group) -> None:
        """Check every file that has been opened. The ranks share the work."""
        paths = sorted(self._paths)[ranks.rank :: ranks.size]
        shows_progress = ranks.rank == 0 and bool(paths)
        with folders.together(ranks, "the checkpoint cannot be used"):
            for path in tqdm(paths, "checking", unit="file", disable=None if shows_progress else True):
                verify(path)

    def count(self, bytes_read: int) -> None:
        """Close the mapped files once enough has been read through them. They reopen on the next access."""
        self._bytes += bytes_read
        if self._bytes > _RELOAD_BYTES:
            self._open = {path: content for path, content in self._open.items() if not zipfile.is_zipfile(path)}
            self._bytes = 0
