"""A run's folder: one subfolder for each saved iteration, and a file that names the latest."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron.errors import UsageError
from megatron.parallel.group import Group

TRACKER = "latest_checkpointed_iteration.txt"
DRAFT = ".unfinished"
LOCK = ".lock"
_NEXT_TRACKER = f".{TRACKER}"
_ITERATION = re.compile(r"iter_(\d+)(\.replaced\d+)?")


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def iteration_of(folder: Path) -> int | None:
    match = _ITERATION.fullmatch(folder.name)
    return int(match[1]) if match else None


def saved_iterations(root: Path) -> dict[Path, int]:
    numbers = {folder: iteration_of(folder) for folder in root.glob("iter_*")}
    return {folder: number for folder, number in numbers.items() if number is not None}


def latest_folder(root: Path) -> Path | None:
    """The folder that the tracker names, whether or not it exists. A save may have been killed between two renames."""
    tracker = root / TRACKER
    if not tracker.is_file():
        return _untracked_first_save(root)
    text = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if text != "release" and not text.isdecimal():
        raise UsageError(f"{tracker} holds {text[:40]!r}, not an iteration; write the number of an iter_ folder in it")
    folder = root / text if text == "release" else iteration_folder(root, int(text))
    if not folder.exists() and (root / _NEXT_TRACKER).is_file():
        return max(root.glob(f"{folder.name}.replaced*"), key=lambda path: (len(path.name), path.name), default=folder)
    return folder


def _untracked_first_save(root: Path) -> Path | None:
    """A run's first save, if it was killed after its folder got its name and before the tracker got its own."""
    next_tracker = root / _NEXT_TRACKER
    number = next_tracker.read_text() if next_tracker.is_file() else ""
    if not number.isdecimal():
        return None
    folder = iteration_folder(root, int(number))
    return folder if folder.is_dir() else None


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read
        sync(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot write {path}: {error}; the earlier checkpoints are untouched") from error


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def together(ranks: Group, doing: str) -> Iterator[None]:
    """A barrier at which one rank's trouble with files becomes every rank's error. The body must not communicate."""
    problem = None
    try:
        yield
    except (OSError, UsageError) as error:
        problem = f"{doing}: {error}"
    for found in ranks.gather_objects(problem):
        if found:
            raise UsageError(found)


@contextmanager
def new_iteration(root: Path, iteration: int, ranks: Group) -> Iterator[Path]:
    """An empty folder for all ranks to fill. It gets its name, and becomes the latest, only once they all have.

    The body raises UsageError only on all ranks together.
    """
    final = iteration_folder(root, iteration)
    draft = make_draft(root, ranks)
    try:
        yield draft
        with together(ranks, f"cannot finish {final}"):
            if ranks.rank == 0:
                _publish(draft, final, iteration)
    except UsageError:
        if ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)  # the disk may be full
        raise


def _publish(draft: Path, final: Path, iteration: int) -> None:
    root, tracker = final.parent, final.parent / _NEXT_TRACKER
    tracker.write_text(str(iteration))
    sync(tracker)
    sync(draft)
    if final.exists():
        names = (root / f"{final.name}.replaced{number}" for number in count(1))
        final.rename(next(name for name in names if not name.exists()))
    draft.rename(final)
    sync(root)
    tracker.replace(root / TRACKER)
    sync(root)


def remove_old(root: Path, iteration: int, keep: int) -> None:
    """Keep this many iterations up to `iteration`. A folder loses its name before it loses a file."""
    saved = saved_iterations(root)
    kept = sorted({number for number in saved.values() if number <= iteration})[-keep:]
    for folder, number in saved.items():
        if number < kept[0] and not folder.is_symlink():
            shutil.rmtree(folder.rename(root / DRAFT))


def make_draft(root: Path, ranks: Group) -> Path:
    """The folder of a save in progress. What an interrupted save left there goes."""
    draft = root / DRAFT
    with together(ranks, f"cannot save to {root}"):
        if ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
    with together(ranks, f"cannot save to {root}"):
        if not draft.is_dir():
            raise UsageError(f"rank {ranks.rank} does not see what rank 0 writes there; use a folder that all share")
    return draft
