"""Tokenizes files of conversations once, into a folder that later runs and the other ranks map."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from megatron.data.atomic import sync, temporary_name
from megatron.data.chats.encoding import Conversation, Encoder, Rendered, share_prompt
from megatron.data.chats.files import place, read_records
from megatron.data.chats.records import read_record
from megatron.data.chats.template import TemplateError
from megatron.errors import UsageError, is_first_local_rank

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FORMAT = 2  # Raise it when the same key would give other tokens or targets.
_CHARACTERS_AT_ONCE = 2**18
_ENTRY = np.dtype([("file", "i4"), ("line", "i8"), ("length", "i8"), ("targets", "i8")])
_ARRAYS: dict[str, np.dtype] = {"tokens": np.dtype("i4"), "is_target": np.dtype(bool), "entries": _ENTRY}


class Tokenized(NamedTuple):
    tokens: np.ndarray  # of all conversations, end to end
    is_target: np.ndarray
    entries: np.ndarray  # one `_ENTRY` for each conversation
    digest: str  # of the tokens and targets
    remarks: dict[str, int]


class _Record(NamedTuple):
    line: int
    sides: list[Rendered]


def tokenized(
    paths: Sequence[Path], tokenizer: PreTrainedTokenizerBase, pairs: bool, folder: str | None, shows_progress: bool
) -> Tokenized:
    key = _key(paths, tokenizer, pairs)
    root = Path(folder) if folder else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep"
    cache = root / f"chats-{key}"
    if found := _load(cache):
        return found
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{cache.name}.lock"):
            if found := _load(cache):
                return found
            shutil.rmtree(cache, ignore_errors=True)  # a damaged one
            # Whichever rank came first does the work, so it shows the bar in the first rank's place.
            with _draft_of(cache) as draft:
                _write(draft, paths, Encoder(tokenizer), pairs, shows_progress or not is_first_local_rank())
            if found := _load(cache):
                return found
            raise OSError(f"{cache.name} cannot be read back")
    except OSError as error:
        raise UsageError(
            f"cannot keep the tokenized conversations in {root} ({error.strerror or error}); "
            "give --data-cache-path a writable folder"
        ) from error


def _key(paths: Sequence[Path], tokenizer: PreTrainedTokenizerBase, pairs: bool) -> str:
    contents = []
    for path in paths:
        try:
            with path.open("rb") as file:
                contents.append((path.suffix.lower(), hashlib.file_digest(file, "sha256").hexdigest()))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # Each call of the tokenizer sets these two anew.
    backend.no_padding()
    settings = [_FORMAT, contents, pairs, tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256((json.dumps(settings, sort_keys=True) + backend.to_str()).encode()).hexdigest()[:32]


def _load(cache: Path) -> Tokenized | None:
    with suppress(OSError, ValueError, KeyError):  # absent or cut short
        summary = json.loads((cache / "summary.json").read_bytes())
        tokens, is_target, entries = (
            np.memmap(cache / name, dtype, "r", shape=summary["sizes"][name]) for name, dtype in _ARRAYS.items()
        )
        return Tokenized(tokens, is_target, entries, summary["digest"], summary["remarks"])
    return None


@contextmanager
def _draft_of(cache: Path) -> Iterator[Path]:
    draft = temporary_name(cache)
    draft.mkdir()
    try:
        yield draft
        for path in draft.iterdir():
            sync(path)
        try:
            draft.rename(cache)
        except OSError:
            if not cache.is_dir():  # Some shared file systems lock for one machine only, and another may have won.
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(folder: Path, paths: Sequence[Path], encoder: Encoder, pairs: bool, shows_progress: bool) -> None:
    digest = hashlib.sha256()
    with (
        (folder / "tokens").open("wb") as tokens_file,
        (folder / "is_target").open("wb") as targets_file,
        (folder / "entries").open("wb") as entries_file,
        tqdm(desc="tokenizing", unit=" records", disable=not shows_progress) as progress,
    ):
        for file_number, path in enumerate(paths):
            for line, sides in _conversations(path, encoder, pairs):
                for tokens, is_target in sides:
                    tokens_file.write(tokens.data)
                    targets_file.write(is_target.data)
                    entries_file.write(np.array((file_number, line, len(tokens), is_target.sum()), _ENTRY).tobytes())
                    digest.update(tokens.tobytes() + is_target.tobytes())
                progress.update()
    sizes = {name: (folder / name).stat().st_size // dtype.itemsize for name, dtype in _ARRAYS.items()}
    summary = {"sizes": sizes, "digest": digest.hexdigest(), "remarks": encoder.remarks}
    (folder / "summary.json").write_text(json.dumps(summary))


def _conversations(path: Path, encoder: Encoder, pairs: bool) -> Iterator[tuple[int, list[Conversation]]]:
    is_empty = True
    for batch in _batches(path, encoder, pairs):
        is_empty = False
        done = encoder.tokenize([side for record in batch for side in record.sides])
        for line, rendered in batch:
            with _naming(path, line):
                sides = [next(done) for _ in rendered]
                if not all(side.is_target.any() for side in sides):
                    raise UsageError("it has no token to train on; remove the record")
                if pairs:
                    share_prompt(rendered, sides)
            yield line, sides
    if is_empty:
        raise UsageError(f"{path} holds no records")


def _batches(path: Path, encoder: Encoder, pairs: bool) -> Iterator[list[_Record]]:
    batch: list[_Record] = []
    size = 0
    for line, record in read_records(path):
        with _naming(path, line):
            sides = encoder.render(read_record(record, pairs))
        batch.append(_Record(line, sides))
        size += sum(len(side.text) for side in sides)
        if size >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextmanager
def _naming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except TemplateError:
        raise
    except UsageError as error:
        raise UsageError(f"{place(path, line)}: {error}") from None
