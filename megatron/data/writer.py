"""Write indexed datasets. They appear under their names only once they are complete."""

import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from megatron.data.atomic import sync, temporary_name
from megatron.data.core import core_datasets
from megatron.data.index import Index
from megatron.errors import UsageError


def token_dtype(vocab_size: int) -> np.dtype:
    """The type that every Megatron stores this vocabulary's tokens in."""
    return np.dtype(np.uint16 if vocab_size < 65500 else np.int32)


def write_index(path: Path, index: Index) -> None:
    # The builder is given no tokens, so that its slow import waits until the input has been read and found good.
    builder = core_datasets("indexed_dataset").IndexedDatasetBuilder(os.devnull, index.dtype.type)
    builder.sequence_lengths, builder.document_indices = index.lengths, index.boundaries
    builder.finalize(str(path))


class DatasetWriter:
    """One dataset in the making. `write_datasets` opens and publishes it."""

    def __init__(self, prefix: str, dtype: np.dtype, cleanup: ExitStack) -> None:
        self.prefix, self.dtype = prefix, dtype
        self._bin, self._idx = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self._new_bin, self._new_idx = temporary_name(self._bin), temporary_name(self._idx)
        self._lengths, self._boundaries = array("i"), array("q", [0])
        self._bin.parent.mkdir(parents=True, exist_ok=True)
        for path in (self._new_bin, self._new_idx):
            cleanup.callback(path.unlink, missing_ok=True)
        self._file = cleanup.enter_context(self._new_bin.open("xb"))

    @property
    def index(self) -> Index:
        return Index(self.dtype, np.asarray(self._lengths), np.asarray(self._boundaries))

    def add_tokens(self, tokens: np.ndarray) -> None:
        self._file.write(tokens.astype(self.dtype, copy=False).data)

    def add_documents(self, index: Index) -> None:
        """Say how the next tokens divide into sequences and documents."""
        self._boundaries.frombytes((index.boundaries[1:].astype(np.int64) + len(self._lengths)).tobytes())
        self._lengths.frombytes(index.lengths.astype(np.int32).tobytes())

    def finish(self) -> None:
        self._file.close()
        write_index(self._new_idx, self.index)
        sync(self._new_bin)
        sync(self._new_idx)

    def publish(self) -> None:
        # Two files cannot be renamed at once. In this order no index is ever seen beside another's tokens.
        self._idx.unlink(missing_ok=True)
        self._new_bin.replace(self._bin)
        self._new_idx.replace(self._idx)

    def summary(self) -> str:
        return f"wrote {self.prefix} (.bin, .idx): {self.index.documents:,} documents, {self.index.tokens:,} tokens"


@contextmanager
def write_datasets(prefixes: Sequence[str], dtype: np.dtype) -> Iterator[list[DatasetWriter]]:
    """A writer for each prefix. If the block fails, nothing is written and existing files stay as they were."""
    try:
        with ExitStack() as cleanup:
            writers = [DatasetWriter(prefix, dtype, cleanup) for prefix in prefixes]
            yield writers
            for writer in writers:
                writer.finish()
            for writer in writers:
                writer.publish()
    except OSError as error:
        raise UsageError(f"cannot write {', '.join(prefixes)}: {error}") from error
