"""A model from a checkpoint, with no flags."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from megatron.checkpointing.native import WEIGHTS, NativeCheckpoint
from megatron.config import EXECUTION_FIELDS
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.parallel import Mesh
from megatron.parallel.slices import load_logical, uninitialized


def from_pretrained(
    source: str | PathLike[str], dtype: torch.dtype = torch.float32, *, mesh: Mesh | None = None, **settings: Any
) -> GPTModel:
    """The model in evaluation mode, on torch's default device. `settings` are config fields that keep its meaning."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UsageError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
    allowed = (*EXECUTION_FIELDS, "attention_dropout", "hidden_dropout", "make_vocab_size_divisible_by")
    if refused := [name for name in settings if name not in allowed]:
        raise UsageError(f"from_pretrained cannot set {', '.join(refused)}; it can set {', '.join(allowed)}")
    mesh = mesh or Mesh.default()
    checkpoint = NativeCheckpoint.find(Path(source))
    checkpoint.verify([WEIGHTS], mesh.model_group)
    precision = {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16}
    with uninitialized():
        model = GPTModel(replace(checkpoint.config, **{**precision, **settings}), mesh=mesh)
    load_logical(model, checkpoint.reader(WEIGHTS))
    return model.eval()
