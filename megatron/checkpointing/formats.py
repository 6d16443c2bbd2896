"""Tells the formats apart."""

from os import PathLike
from pathlib import Path

from megatron.checkpointing import folders, native
from megatron.checkpointing.hf.reader import HuggingFaceCheckpoint, download
from megatron.checkpointing.megads.files import find_save
from megatron.checkpointing.megads.reader import MegatronCheckpoint
from megatron.checkpointing.source import Source
from megatron.errors import UsageError


def format_of(path: Path) -> str | None:
    """None if the folder does not claim to be a checkpoint."""
    saved = folders.latest_folder(path) or path
    if (saved / native.MANIFEST).is_file():
        return "native"
    if (path / "config.json").is_file():
        return "hf"
    if find_save(path):
        return "megatron"
    # The tracker names a folder that is missing or damaged, which the reader will explain.
    return "native" if saved != path else None


def open_checkpoint(
    source: str | PathLike[str], *, qkv_layout: str | None = None, true_vocab_size: int | None = None
) -> Source:
    """A folder in any format, or the name of a model on the Hugging Face hub."""
    path = Path(source).expanduser()
    if not path.exists():
        path = download(str(source))
    if not path.is_dir():
        raise UsageError(f"{path} is a file; give the checkpoint's folder")
    found = format_of(path)
    if found == "megatron":
        return MegatronCheckpoint(path, qkv_layout, true_vocab_size)
    if found is None:
        hint = "; give one of its iter_ or global_step folders" * any(
            [*path.glob("iter_*"), *path.glob("global_step*")]
        )
        raise UsageError(f"{path} holds no checkpoint: it has no {folders.TRACKER}, config.json or model files{hint}")
    if qkv_layout or true_vocab_size:
        raise UsageError(f"a QKV layout or a true vocabulary size applies to Megatron-DeepSpeed's files, not to {path}")
    return HuggingFaceCheckpoint(path) if found == "hf" else native.NativeCheckpoint.find(path)
