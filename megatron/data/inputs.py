"""Finds the files of a corpus, and reads them a chunk of records at a time."""

import glob
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron.config import text_files
from megatron.config.text_files import TABLES, holds_records
from megatron.errors import UsageError

if TYPE_CHECKING:
    import pyarrow

CHUNK_BYTES = 2**18
_ROWS_AT_ONCE = 256  # of a table
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # of `datasets`


class Chunk(NamedTuple):
    path: Path
    first_line: int  # or row, counted from 1
    lines: Sequence[bytes | dict[str, Any]]  # lines of JSON, or a table's rows


def find_files(name: str, flag: str = "--input") -> list[Path]:
    """What one word of that flag names: a file, a folder at every depth, or a pattern in which ** is any depth."""
    # Path.glob takes no absolute pattern.
    matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    if not matches:
        raise UsageError(f"{flag} {name} does not exist")
    found = [Path(match) for match in matches]
    if any(path.is_dir() for path in found):
        found = _corpus_files([each for path in found for each in _everything_in(path)])
    if not found:
        raise UsageError(f"{flag} {name} holds no JSON Lines, Parquet or Arrow file; name files of other endings")
    return list(dict.fromkeys(found))


def _everything_in(path: Path) -> list[Path]:
    """A file itself, or what a folder holds. Hidden names are left out, as a shell's patterns leave them."""
    if not path.is_dir():
        return [path]
    names = sorted(glob.glob("**", root_dir=path, recursive=True))  # noqa: PTH207 (Path.glob skips linked folders)
    return [path / name for name in names]


def _corpus_files(paths: list[Path]) -> list[Path]:
    files = [path for path in dict.fromkeys(paths) if path.is_file() and path.name not in _DESCRIPTIONS]
    # `datasets` keeps the results of `map` beside its data, and they would repeat the documents.
    others = [path for path in files if not holds_records(path) or path.match("cache-*.arrow")]
    if others:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        message = "warning: not reading %s%s, which by its name is no part of the corpus"
        logging.getLogger(__name__).warning(message, ", ".join(map(str, others[:3])), more)
    left_out = set(others)
    return [path for path in files if path not in left_out]


def is_plain(path: Path) -> bool:
    """Whether its size is that of its text."""
    return path.is_file() and path.suffix.lower() not in (*text_files.DECOMPRESSORS, *TABLES)


def read_chunks(paths: Sequence[Path], keys: Sequence[str] | None) -> Iterator[Chunk]:
    """Of a table, only the columns `keys` are read, or all if that is None."""
    for path in paths:
        number = 1
        chunks = _rows(path, keys) if path.suffix.lower() in TABLES else _lines(path)
        for records in chunks:
            yield Chunk(path, number, records)
            number += len(records)


def _lines(path: Path) -> Iterator[list[bytes]]:
    with text_files.open_bytes(path) as file:
        while lines := file.readlines(CHUNK_BYTES):
            yield lines


def _rows(path: Path, keys: Sequence[str] | None) -> Iterator[list[dict[str, Any]]]:
    import pyarrow  # slow to import

    try:
        with pyarrow.OSFile(str(path)) as file:
            for batch in _batches(file, path, keys):
                columns = batch if keys is None else batch.select(keys)
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    yield columns.slice(start, _ROWS_AT_ONCE).to_pylist()
    except (OSError, pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _batches(file: "pyarrow.NativeFile", path: Path, keys: Sequence[str] | None) -> Iterator["pyarrow.RecordBatch"]:
    from pyarrow import ipc, parquet

    if path.suffix.lower() == ".parquet":
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        schema, batches = table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE, columns=keys, use_threads=False)
    elif file.read_at(6, 0) == b"ARROW1":  # Arrow has two formats with one ending
        table = ipc.open_file(file)
        schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
    else:
        file.seek(0)
        batches = ipc.open_stream(file)
        schema = batches.schema
    if missing := [key for key in keys or () if key not in schema.names]:
        raise UsageError(
            f"{path} has no column {missing[0]!r}, only {schema.names}; name the right one with --json-keys"
        )
    return batches
