"""Keep index arrays on disk. Every rank can build them alike, so none waits for another or needs its folder."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron.data.atomic import sync, temporary_name
from megatron.data.open_files import MappedArray

_FORMAT = 1  # Raise it when the same key would give other arrays.
_WORTH_KEEPING = 16 * 2**20  # Bytes. Less takes a fraction of a second to build.


@dataclass(frozen=True)
class IndexCache:
    folder: Path
    requested: bool  # by --data-cache-path; the default folder is used only when that saves time

    @classmethod
    def for_dataset(cls, prefix: str, data_cache_path: str | None) -> "IndexCache":
        if data_cache_path:
            return cls(Path(data_cache_path), requested=True)
        return cls(Path(prefix).parent / "index-cache", requested=False)

    def get(
        self, key: tuple[object, ...], names: Sequence[str], build: Callable[[], Sequence[np.ndarray]]
    ) -> Sequence[np.ndarray]:
        """The arrays that `build` gives, one for each name. `key` holds everything that they depend on."""
        digest = hashlib.sha256(repr((_FORMAT, key)).encode()).hexdigest()[:32]
        paths = [self.folder / f"{digest}_{name}.npy" for name in names]
        with suppress(OSError, EOFError, ValueError):  # absent, empty or truncated
            return _load(paths)
        arrays = build()
        if self.requested or sum(array.nbytes for array in arrays) >= _WORTH_KEEPING:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                for path, array in zip(paths, arrays, strict=True):
                    _save(path, array)
                return _load(paths)  # The ranks of a machine share mapped pages.
            except OSError as error:
                logging.getLogger(__name__).warning(
                    "cannot keep the sample order in %s (%s), so each run builds it again; "
                    "give --data-cache-path a writable folder",
                    self.folder,
                    error.strerror or error,
                )
        return arrays


def _load(paths: Sequence[Path]) -> Sequence[np.ndarray]:
    mapped = [MappedArray(partial(np.load, path.resolve(), mmap_mode="r")) for path in paths]
    for array in mapped:
        array()  # a damaged file fails here, where it can be built again
    return _MappedArrays(mapped)


class _MappedArrays(Sequence[np.ndarray]):
    """Arrays on disk, each mapped when it is asked for."""

    def __init__(self, mapped: list[MappedArray]) -> None:
        self._mapped = mapped

    def __len__(self) -> int:
        return len(self._mapped)

    def __getitem__(self, index: Any) -> Any:
        return self._mapped[index]()


def _save(path: Path, array: np.ndarray) -> None:
    temporary = temporary_name(path)
    try:
        with temporary.open("xb") as file:
            np.save(file, array)
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
