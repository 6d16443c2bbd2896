"""An indexed dataset, opened for training."""

import hashlib
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from megatron.data.index import MMAP_HEADER, read_index
from megatron.data.open_files import MappedArray
from megatron.errors import UsageError

_PROBES, _PROBE_TOKENS = 64, 2048  # the stretches of the tokens that `content_fingerprint` reads


class Corpus:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        index = read_index(prefix)
        if index.legacy:
            raise UsageError(
                f"{prefix}.idx is in the legacy lazy format; convert it with "
                f"`python -m megatron merge --input {prefix} --output-prefix {prefix}_mmap`"
            )
        if not index.tokens:
            raise UsageError(f"{prefix} holds no tokens; check the text that it was made from")
        self._dtype, self._sequences = index.dtype, len(index.lengths)
        self._idx, self._bin = _mapped(Path(f"{prefix}.idx")), _mapped(Path(f"{prefix}.bin"))
        # The data's folder may be read-only, so a corrected index stays in memory.
        self._corrected = (index.lengths.copy(), index.starts() * index.dtype.itemsize) if index.corrected else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus, (self.prefix,)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each sequence."""
        return self._lengths_and_offsets()[0]

    def _lengths_and_offsets(self) -> tuple[np.ndarray, np.ndarray]:
        if self._corrected:
            return self._corrected
        lengths = np.frombuffer(self._idx(), "<i4", self._sequences, MMAP_HEADER.size)
        return lengths, np.frombuffer(self._idx(), "<i8", self._sequences, MMAP_HEADER.size + lengths.nbytes)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the sequences' lengths, which are all that sample order depends on."""
        return hashlib.sha256(self.lengths.tobytes()).hexdigest()

    @cached_property
    def content_fingerprint(self) -> str:
        """Also changes with the tokens: with any of a small corpus, and of a large one with those in a sample."""
        digest, tokens = hashlib.sha256(self.fingerprint.encode()), self._bin().view(self._dtype)
        for start in range(0, len(tokens), max(_PROBE_TOKENS, len(tokens) // _PROBES)):
            digest.update(tokens[start : start + _PROBE_TOKENS].astype("<i8").data)
        return digest.hexdigest()[:16]

    def read(self, sequence: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        lengths, offsets = self._lengths_and_offsets()
        tokens = np.frombuffer(self._bin(), self._dtype, lengths[sequence], offsets[sequence])
        return tokens[start:stop].astype(np.int64)


def _mapped(path: Path) -> MappedArray:
    path = path.resolve()
    mapped = MappedArray(partial(_map, path, _version(path)))
    mapped()  # so that a run with few files goes on reading these, even if they are replaced
    return mapped


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _map(path: Path, version: tuple[int, int]) -> np.ndarray:
    if not path.is_file() or _version(path) != version:
        raise UsageError(f"{path} was changed or removed while the run was reading it; restore it and resume")
    return np.memmap(path, mode="r")
