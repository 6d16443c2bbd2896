"""Writes any checkpoint in any format, about a layer at a time."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from megatron.checkpointing import folders, hf_files, native, plain_tokenizers, tokenizer_classes
from megatron.checkpointing.adapted import Merged
from megatron.checkpointing.formats import HF_NAMES, RUN_NAMES, checkpoint_entries
from megatron.checkpointing.hf import writer as hf
from megatron.checkpointing.lock import locked
from megatron.checkpointing.megads import writer as megads
from megatron.checkpointing.peft import layout as peft_layout
from megatron.checkpointing.peft import writer as peft
from megatron.checkpointing.source import MASTER, WEIGHTS, Source, file_bytes, logical_tensors, some
from megatron.config import precision_fields
from megatron.config.conversion import Target
from megatron.errors import UsageError
from megatron.parallel.adapters import is_factor
from megatron.parallel.group import Group
from megatron.parallel.slices import Slice

# These files make a folder look like a checkpoint, so they are removed first and written last.
_MARKERS = (folders.TRACKER, "latest", "config.json", peft_layout.CONFIG, native.MANIFEST)
_Stored = tuple[str, Slice, Tensor]  # with its kind


def convert(
    source: Source,
    output: Path,
    to: str,
    *,
    dtype: torch.dtype | None = None,
    target: Target = Target(),  # noqa: B008
    overwrite: bool = False,
    weights_only: bool = False,
) -> list[str]:
    """The weights keep their dtype unless one is given. Returns notes for the user."""
    _check_output(source, output, to, overwrite)
    # A native run has no need of a conversion, so one is asked for only to get its weights.
    keeps_run = to == "native" and not (weights_only or isinstance(source, native.NativeCheckpoint))
    run = {**source.training, "optimizer": source.optimizer_state()} if keeps_run and source.training else None
    has_optimizer = bool(run and run["optimizer"])
    if has_optimizer:
        source.verify_state(Group())
    elif to == "peft":  # which keeps its adapters in fp32
        source.verify_exact_weights(Group())
    else:
        source = Merged(source) if source.config.lora_rank else source
        source.verify_weights(Group())
    if isinstance(source, Merged):  # whose sums are in fp32
        dtype = dtype or source.config.params_dtype
    config = replace(source.config, **precision_fields(dtype)) if dtype else source.config
    logical = [part for part in logical_tensors(config).values() if to != "peft" or is_factor(part)]
    has_tokenizer = hf_files.has_vocabulary(source.hf_files)
    files = hf_files.gather(source.hf_files, None if has_tokenizer else source.tokenizer)
    total = sum(torch.Size(part.shape).numel() for part in logical)

    with _replacing(output) as draft, tqdm(desc="converting", total=total, unit=" weights", unit_scale=True) as bar:

        def read(part: Slice) -> Tensor:
            stored = source.read_exact(part) if to == "peft" else source.read(part)
            values = stored.to(dtype or stored.dtype)
            if dtype == torch.float16 and (values.isinf() & stored.isfinite()).any():
                raise UsageError(f"{part.name} has values too large for fp16; use --dtype bf16")
            bar.update(min(values.numel(), total - bar.n))  # replicated weights are read once for each rank
            return values

        if to == "hf":
            ids = {} if "config.json" in files else hf_files.stored_special_ids(source)
            if not hf_files.has_vocabulary(files):
                plain = plain_tokenizers.tokenizer_files(source.tokenizer)
                files |= tokenizer_classes.pinned(plain, hf_files.model_type(files))
            notes = hf.write(draft, config, read, files, ids)
        elif to == "peft":
            notes = peft.write(draft, source, read, files)
        elif to == "megatron":
            notes = megads.write(draft, config, read, files, source.tokenizer, target, source.rotary_fault)
        else:
            state: dict[str, object] = {"tokenizer": source.tokenizer and asdict(source.tokenizer)}
            if source.rotary_fault:
                state["rotary_fault"] = source.rotary_fault
            if run:
                state["training"] = run
            tensors: Iterable[_Stored] = ((WEIGHTS, part, read(part)) for part in logical)
            if has_optimizer:
                tensors = chain(tensors, _optimizer_tensors(source, logical, config.params_dtype))
            native.save(
                draft, source.iteration if run else 0, config, tensors, state, Group(), files, file_bytes(config)
            )
            notes = []
    if run:
        flags = "" if has_optimizer else " and --no-load-optim, since the input has no optimizer state"
        notes.append(f"the run resumes at iteration {source.iteration} with --load {output}{flags}")
    elif source.training:
        notes.append("only the weights were written; the run itself resumes from the input, in any layout")
    return notes


def _optimizer_tensors(source: Source, logical: list[Slice], dtype: torch.dtype) -> Iterator[_Stored]:
    kinds = dict(source.moments())
    if torch.float32 != dtype or dtype != source.config.params_dtype:  # otherwise the weights are exact
        kinds[MASTER] = {part.name for part in logical}
    for kind, names in kinds.items():
        read = source.reader(kind)
        yield from ((kind, part, read(part).float()) for part in logical if part.name in names)


def _contents(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return [path for path in folder.iterdir() if path.name not in (folders.DRAFT, folders.LOCK)]


def _check_output(source: Source, output: Path, to: str, overwrite: bool) -> None:
    if source.folder.resolve().is_relative_to(output.resolve()):
        raise UsageError(f"the output {output} holds the input; choose another folder")
    if _contents(output) and not overwrite:
        raise UsageError(f"the output {output} is not empty; choose another folder, or add --overwrite to replace it")
    replaced = checkpoint_entries(output)
    if _contents(output) and not replaced:
        raise UsageError(
            f"the output {output} holds something other than a checkpoint, so it is not overwritten; "
            "choose another folder"
        )
    needed = HF_NAMES if to in ("hf", "peft") else RUN_NAMES
    names = [path.name for path in _contents(output) if path not in replaced and needed.fullmatch(path.name)]
    if names:
        raise UsageError(
            f"the output {output} holds {some(names)}, which is no part of its checkpoint but would be taken for "
            "part of the new one; move that away, or choose another folder"
        )


@contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    """A hidden folder to fill. The old checkpoint goes only once that is done, and never looks whole in between."""
    existed = output.exists()
    # A folder that a job is saving to exists from that job's start.
    with locked(output, Group()) if existed else nullcontext(), _draft_of(output, existed) as draft:
        yield draft


@contextmanager
def _draft_of(output: Path, existed: bool) -> Iterator[Path]:
    draft = folders.make_draft(output, Group())
    try:
        yield draft
        for path in draft.rglob("*"):
            folders.sync(path)
    except BaseException as error:
        shutil.rmtree(draft if existed else output)
        if isinstance(error, OSError):
            raise UsageError(f"cannot write {output}: {error}") from error
        raise
    for old in sorted(checkpoint_entries(output), key=lambda path: path.name not in _MARKERS):
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
        else:
            old.unlink()
    for new in sorted(draft.iterdir(), key=lambda path: path.name in _MARKERS):
        new.rename(output / new.name)
    draft.rmdir()
    folders.sync(output)
