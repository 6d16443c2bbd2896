"""The checksums of a native checkpoint: the manifest has each file's, and its own."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.checkpointing import folders
from megatron.errors import UsageError

_BLANK = b"0" * 64


def file_record(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def check_file(path: Path, expected: Mapping[str, Any]) -> None:
    if not path.is_file():
        raise UsageError(f"{path} is missing")
    folders.refuse_pointer(path)
    if path.stat().st_size != expected["bytes"]:
        raise UsageError(f"{path} has {path.stat().st_size} bytes, not {expected['bytes']}")
    if file_record(path) != expected:
        raise UsageError(f"{path} does not match its checksum")


def sealed(manifest: Mapping[str, Any]) -> bytes:
    """JSON whose last entry is the checksum of the same text with zeros in that place."""
    content = json.dumps({**manifest, "sha256": _BLANK.decode()}, indent=1).encode()
    return _replace_last(content, _BLANK, hashlib.sha256(content).hexdigest().encode())


def check_seal(content: bytes, manifest: Mapping[str, Any]) -> None:
    claimed = manifest["sha256"]
    blanked = _replace_last(content, claimed.encode(), _BLANK)
    if hashlib.sha256(blanked).hexdigest() != claimed:
        raise UsageError("it does not match its checksum; restore it, or load an earlier iteration")


def _replace_last(content: bytes, old: bytes, new: bytes) -> bytes:
    return new.join(content.rsplit(old, 1))
