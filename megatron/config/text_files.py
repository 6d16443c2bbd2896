"""Opens the text files that people bring."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.errors import UsageError


def _open_zstandard(path: Path) -> io.BufferedIOBase:
    import pyarrow  # slow to import

    return io.BufferedReader(pyarrow.CompressedInputStream(path.open("rb"), "zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], io.BufferedIOBase]] = {
    ".gz": gzip.GzipFile,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
    ".zst": _open_zstandard,
    ".zstd": _open_zstandard,
}
TABLES = (".parquet", ".arrow", ".feather")
_JSON_LINES = (".jsonl", ".json", ".ndjson")
_CORPUS_ENDINGS = (
    *TABLES,
    *(ending + packing for ending in _JSON_LINES for packing in ("", *DECOMPRESSORS)),
)


def holds_records(path: Path) -> bool:
    """Whether it is named as JSON Lines or a table."""
    return path.name.lower().endswith(_CORPUS_ENDINGS)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """The file's content, decompressed if its suffix is in `DECOMPRESSORS`."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with decompress(path) if decompress else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def decode(line: bytes) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(
            f"byte {error.start + 1} is not UTF-8; save the file as UTF-8, named .gz, .zst, .xz or .bz2 if packed"
        ) from error


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without their line ends."""
    with open_bytes(path) as file:
        raw = file.read().splitlines()
    lines = []
    for number, line in enumerate(raw, 1):
        try:
            lines.append(decode(line))
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    return [line for line in lines if line.strip()]
