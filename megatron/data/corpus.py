"""An indexed dataset, opened for training."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np

from megatron.data.core import core_datasets
from megatron.data.index import read_index
from megatron.errors import UsageError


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
        self.lengths = index.lengths
        self._dataset = core_datasets("indexed_dataset").IndexedDataset(prefix)
        if index.corrected:
            # megatron-core takes an index only from a file, and the data's folder may be read-only.
            self._dataset.index.sequence_lengths = index.lengths
            self._dataset.index.sequence_pointers = index.starts() * index.dtype.itemsize

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled IndexedDataset reopens its files and would lose the correction.
        return Corpus, (self.prefix,)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the sequences' lengths, which are all that sample order depends on."""
        return hashlib.sha256(self.lengths.tobytes()).hexdigest()

    def read(self, sequence: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        # A copy, since IndexedDataset unmaps its file when it is collected, whatever views remain.
        return self._dataset.get(sequence, start, None if stop is None else stop - start).astype(np.int64)
