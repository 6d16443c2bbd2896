"""Loads a DeepSpeed JSON file, which may have comments and trailing commas."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import hjson

from megatron.config import text_files
from megatron.errors import UsageError


def load_document(config: Mapping[str, Any] | str | PathLike[str]) -> dict[str, Any]:
    """A config that is given as a dictionary or as a file, unchecked."""
    return dict(config) if isinstance(config, Mapping) else _load(str(config))


def _load(path: str) -> dict[str, Any]:
    try:
        with text_files.open_bytes(Path(path)) as file:
            content = file.read()
    except UsageError as error:
        raise UsageError(f"--deepspeed_config: {error}") from error
    try:
        text = content.decode("utf-8-sig")
        document = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, IndexError, OverflowError) as error:  # hjson raises the last two on some broken files
        raise UsageError(f"--deepspeed_config {path} is not valid UTF-8 JSON: {error}") from error
    if not text.strip():  # what a script leaves when its template is missing
        raise UsageError(f"--deepspeed_config {path} is empty; write the config, or remove the flag")
    if not isinstance(document, dict):
        raise UsageError(f"--deepspeed_config {path} must hold one JSON object, not {json.dumps(document)[:40]}")
    return document


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise ValueError(f"{key} is given twice, as {json.dumps(section[key])} and {json.dumps(value)}; keep one")
        section[key] = value
    return section
