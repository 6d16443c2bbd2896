"""Tells the formats apart."""

import re
import warnings
from os import PathLike
from pathlib import Path

from megatron.checkpointing import folders, hf_files, native
from megatron.checkpointing.adapted import Merged
from megatron.checkpointing.hf.reader import WEIGHT_FILES, HuggingFaceCheckpoint, has_weights, locate
from megatron.checkpointing.megads.files import find_save, is_save
from megatron.checkpointing.megads.reader import MegatronCheckpoint
from megatron.checkpointing.peft import layout as peft
from megatron.checkpointing.peft.reader import PeftCheckpoint
from megatron.checkpointing.source import Source, some
from megatron.errors import UsageError

_HF_FILES = "|".join(re.escape(name.split("/")[0]) for name in (*hf_files.CONFIGS, *hf_files.TOKENIZER_FILES))
_PEFT_FILES = "|".join(map(re.escape, (peft.CONFIG, *peft.WEIGHTS)))
HF_NAMES = re.compile(f"{WEIGHT_FILES.pattern}|{_HF_FILES}|{_PEFT_FILES}")
RUN_NAMES = re.compile(rf"iter_\d+(\.replaced\d+)?|global_step\d+|release|latest|{re.escape(folders.TRACKER)}")
_SAVE_NAMES = re.compile(
    rf"{re.escape(native.MANIFEST)}|{hf_files.FOLDER}|\w+-\d{{5}}-\d{{3}}\.safetensors"
    r"|mp_rank_[\d_]+|(\w*mp_rank_\d+_|layer_\d+-model_\d+-)(model|optim)_states\.pt"
)


def _holds_save(path: Path) -> bool:
    return is_save(path) or any(path.glob(f"{native.WEIGHTS}-*-*.safetensors"))


def checkpoint_entries(path: Path) -> set[Path]:
    """The entries of a folder that belong to a checkpoint. A config.json, say, counts only beside its weights."""
    found: set[Path] = set()

    def named(names: re.Pattern[str]) -> set[Path]:
        return {entry for entry in path.glob("*") if names.fullmatch(entry.name)}

    config = path / "config.json"
    is_model = has_weights(path) and config.is_file() and b'"model_type"' in config.read_bytes()
    if is_model or peft.is_adapter(path):
        found |= named(HF_NAMES) | {path / Path(name).parts[0] for name in hf_files.find(path)}
    saves = {folder for folder in named(RUN_NAMES) if _holds_save(folder)}
    if saves:
        found |= saves | {tracker for tracker in (path / "latest", path / folders.TRACKER) if tracker.is_file()}
    if _holds_save(path):
        found |= named(_SAVE_NAMES)
    return found


def format_of(path: Path) -> str | None:
    """None if the folder does not claim to be a checkpoint."""
    saved = folders.latest_folder(path) or path
    if (saved / native.MANIFEST).is_file():
        return "native"
    if peft.is_adapter(path):
        return "peft"
    # A run's folder may hold DeepSpeed's config.json, and transformers' Trainer leaves a DeepSpeed save in a model's.
    has_config = (path / "config.json").is_file()
    if not (has_config and has_weights(path)) and find_save(path):
        return "megatron"
    if has_config:
        return "hf"
    # The tracker names a folder that is missing or damaged, which the reader will explain.
    return "native" if saved != path else None


def open_checkpoint(
    source: str | PathLike[str],
    *,
    qkv_layout: str | None = None,
    true_vocab_size: int | None = None,
    allows_own_tensors: bool = False,
    keeps_adapter: bool = False,
) -> Source:
    """A folder in any format, or the name of a model on the Hugging Face hub.

    Without `keeps_adapter`, a model with a LoRA adapter reads as the plain model with the merged weights.
    """
    checkpoint = _open(source, qkv_layout, true_vocab_size)
    if checkpoint.own_tensors and not allows_own_tensors:
        raise UsageError(
            f"{checkpoint.folder} holds {some(checkpoint.own_tensors)}, which a script added to the model and only "
            "that script's code can use; build the model with it, and call load_checkpoint"
        )
    if checkpoint.rotary_fault:
        warnings.warn(
            f"{checkpoint.folder} was trained under Megatron-DeepSpeed's faulty rotary, which "
            f"{checkpoint.rotary_fault}. Lockstep and transformers apply the true one, so the model will give other "
            "outputs and needs fine-tuning",
            stacklevel=2,
        )
    return Merged(checkpoint) if checkpoint.config.lora_rank and not keeps_adapter else checkpoint


def _open(source: str | PathLike[str], qkv_layout: str | None, true_vocab_size: int | None) -> Source:
    path, name = locate(str(source))
    if not path.is_dir():
        raise UsageError(f"{path} is a file; give the checkpoint's folder")
    found = format_of(path)
    if found == "megatron":
        return MegatronCheckpoint(path, qkv_layout, true_vocab_size)
    if found is None:
        has_saves = any(path.glob("iter_*")) or any(path.glob("global_step*"))
        hint = "; give one of its iter_ or global_step folders" if has_saves else ""
        raise UsageError(f"{path} holds no checkpoint: it has no {folders.TRACKER}, config.json or model files{hint}")
    if qkv_layout or true_vocab_size is not None:
        raise UsageError(f"a QKV layout or a true vocabulary size applies to Megatron-DeepSpeed's files, not to {path}")
    if found == "peft":
        return PeftCheckpoint(path)
    return HuggingFaceCheckpoint(path, name) if found == "hf" else native.NativeCheckpoint.find(path)
