"""Write indexed datasets. They appear under their names only once they are complete."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from megatron.data.atomic import sync, temporary_name
from megatron.data.index import MMAP_HEADER, MMAP_MAGIC, TOKEN_TYPES, Index
from megatron.errors import UsageError


def token_dtype(vocab_size: int) -> np.dtype:
    """The type that every Megatron stores this vocabulary's tokens in."""
    return np.dtype(np.uint16 if vocab_size < 65500 else np.int32)


class IndexWriter:
    """Writes an index in constant memory; megatron-core's builder holds some 60 bytes for each sequence.

    The lengths go straight to the file. The offsets and boundaries, which follow them there, wait in nameless files.
    """

    def __init__(self, path: Path, dtype: np.dtype, cleanup: ExitStack) -> None:
        self.dtype, self.sequences, self.documents, self.tokens = dtype, 0, 0, 0
        self._file = cleanup.enter_context(path.open("xb"))
        self._offsets = cleanup.enter_context(TemporaryFile(dir=path.parent))  # noqa: SIM115
        self._boundaries = cleanup.enter_context(TemporaryFile(dir=path.parent))  # noqa: SIM115
        self._file.seek(MMAP_HEADER.size)
        self._boundaries.write(bytes(8))

    def add(self, index: Index) -> None:
        self._file.write(index.lengths.astype("<i4").data)
        self._offsets.write(((index.starts() + self.tokens) * self.dtype.itemsize).astype("<i8").data)
        self._boundaries.write((index.boundaries[1:].astype("<i8") + self.sequences).data)
        self.sequences += len(index.lengths)
        self.documents += index.documents
        self.tokens += index.tokens

    def close(self) -> None:
        for part in (self._offsets, self._boundaries):
            part.seek(0)
            shutil.copyfileobj(part, self._file)
        (code,) = (code for code, name in TOKEN_TYPES.items() if name == self.dtype.name)
        self._file.seek(0)
        self._file.write(MMAP_HEADER.pack(MMAP_MAGIC, 1, code, self.sequences, self.documents + 1))
        self._file.close()


class DatasetWriter:
    """One dataset in the making. `write_datasets` opens and publishes it."""

    def __init__(self, prefix: str, dtype: np.dtype, cleanup: ExitStack) -> None:
        self.prefix, self.dtype = prefix, dtype
        self._bin, self._idx = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self._new_bin, self._new_idx = temporary_name(self._bin), temporary_name(self._idx)
        self._bin.parent.mkdir(parents=True, exist_ok=True)
        for path in (self._new_bin, self._new_idx):
            cleanup.callback(path.unlink, missing_ok=True)
        self._file = cleanup.enter_context(self._new_bin.open("xb"))
        self.index = IndexWriter(self._new_idx, dtype, cleanup)

    def add_tokens(self, tokens: np.ndarray) -> None:
        self._file.write(tokens.astype(self.dtype, copy=False).data)

    def add_documents(self, index: Index) -> None:
        """Say how the next tokens divide into sequences and documents."""
        self.index.add(index)

    def finish(self) -> None:
        self._file.close()
        self.index.close()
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
