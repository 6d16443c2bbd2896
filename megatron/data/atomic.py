"""Files that appear whole or not at all."""

import os
import uuid
from pathlib import Path


def temporary_name(path: Path) -> Path:
    """A hidden name beside `path` that no other process or machine will choose."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")


def sync(path: Path) -> None:
    """Put a file on disk, so that a crash after it is renamed cannot leave the new name on half of it."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
