"""Opens the text files that people bring."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from megatron.errors import UsageError


@contextmanager
def open_bytes(path: Path) -> Iterator[BufferedIOBase]:
    """The file's content, unpacked if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def decode(line: bytes) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8, named .gz if packed") from error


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
