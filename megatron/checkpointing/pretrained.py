"""A model from any checkpoint, with no flags."""

import sys
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from tqdm import tqdm

from megatron.checkpointing.formats import open_checkpoint
from megatron.checkpointing.source import DTYPES, Source
from megatron.config import RUN_FIELDS, precision_fields
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.initialization import UNINITIALIZED
from megatron.parallel.slices import Slice, load_logical, parameter_layouts


def from_pretrained(
    source: str | PathLike[str],
    dtype: torch.dtype = torch.float32,
    *,
    mesh: Mesh | None = None,
    qkv_layout: str | None = None,
    true_vocab_size: int | None = None,
    **settings: Any,
) -> GPTModel:
    """The model in evaluation mode, on torch's default device. `settings` are config fields that keep its meaning."""
    if dtype not in DTYPES.values():
        raise UsageError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
    if refused := [name for name in settings if name not in RUN_FIELDS]:
        raise UsageError(f"from_pretrained cannot set {', '.join(refused)}; it can set {', '.join(RUN_FIELDS)}")
    mesh = mesh or Mesh.default()
    checkpoint = open_checkpoint(source, qkv_layout=qkv_layout, true_vocab_size=true_vocab_size)
    return load_model(checkpoint, dtype, mesh, **settings)


def load_model(checkpoint: Source, dtype: torch.dtype, mesh: Mesh, **settings: Any) -> GPTModel:
    """As `from_pretrained`, from a checkpoint that is open already."""
    is_printer = mesh.world.rank == 0
    if is_printer and checkpoint.notes:
        print(f"reading {checkpoint.folder}: {checkpoint.format}", *checkpoint.notes, sep="\n  ", file=sys.stderr)
    checkpoint.verify_weights(mesh.model_group)
    config = replace(checkpoint.config, **{**precision_fields(dtype), **settings})
    model = GPTModel(config, mesh=mesh, initializer=UNINITIALIZED)
    total = sum(len(layout.slices) for _, layout in parameter_layouts(model))
    with tqdm(desc="loading", total=total, unit="tensor", disable=None if is_printer else True) as bar:

        def read(part: Slice) -> torch.Tensor:
            bar.update()
            return checkpoint.read(part)

        load_logical(model, read)
    return model.eval()
